// Follows each source, and has the compiler spell out the kernel's parameters as numbers in the
// symbol of `probe`. `signature.rs` reads them.

struct __half;
struct __nv_bfloat16;

namespace flodl_signature {

using Code = unsigned long long;

template <typename T>
constexpr Code kind = __is_enum(T) ? 1 : 0;
#define FLODL_KIND(type, number) \
  template <>                    \
  constexpr Code kind<type> = number;
FLODL_KIND(char, 1)
FLODL_KIND(signed char, 1)
FLODL_KIND(unsigned char, 1)
FLODL_KIND(short, 1)
FLODL_KIND(unsigned short, 1)
FLODL_KIND(int, 1)
FLODL_KIND(unsigned int, 1)
FLODL_KIND(long, 1)
FLODL_KIND(unsigned long, 1)
FLODL_KIND(long long, 1)
FLODL_KIND(unsigned long long, 1)
FLODL_KIND(float, 2)
FLODL_KIND(double, 2)
FLODL_KIND(__half, 3)
FLODL_KIND(__nv_bfloat16, 4)
FLODL_KIND(bool, 5)

// From the low bits up: the kind in 4, the access in 4, the alignment in 16, and the size.
template <typename T>
constexpr Code code = kind<T> | Code{alignof(T)} << 8 | Code{sizeof(T)} << 24;
template <>
constexpr Code code<void> = code<char> - kind<char>;
template <typename T>
constexpr Code code<volatile T> = code<T>;
template <typename T>
constexpr Code code<const T*> = (code<T> & ~0xf0ULL) | 0x10;
template <typename T>
constexpr Code code<T*> = (code<T> & ~0xf0ULL) | 0x20;

#if __cplusplus >= 202002L

// A struct is a code of this kind, those of its fields, and kEnd.
constexpr Code kStruct = 6, kEnd = 7;
constexpr int kMostFields = 64, kMostCodes = 128;

struct Codes {
  Code all[kMostCodes];
  int count;

  __device__ constexpr void push(Code next) {
    if (count < kMostCodes) all[count] = next;
    ++count;
  }
};

template <typename T>
constexpr bool has_fields = false;
template <typename T>
  requires(__is_class(T) && __is_aggregate(T) && __is_literal_type(T) && requires { T{}; })
constexpr bool has_fields<T> = true;

template <typename T>
__device__ constexpr void describe(Codes& codes);

// It initialises a field of any type, and notes which that is.
struct Field {
  Codes* codes;

  template <typename T>
  __device__ constexpr operator T() const {
    describe<T>(*codes);
    return T{};
  }
};

template <typename T, typename... Fields>
constexpr bool has_room_for = requires { T{Fields{}...}; };

template <typename T, typename... Fields>
__device__ constexpr void describe_fields(Codes& codes, Fields... fields) {
  if constexpr (sizeof...(Fields) > kMostFields) {
    codes.count += kMostCodes;
  } else if constexpr (has_room_for<T, Fields..., Field>) {
    describe_fields<T>(codes, fields..., Field{&codes});
  } else {
    static_cast<void>(T{fields...});
  }
}

template <typename T>
__device__ constexpr void describe(Codes& codes) {
  if constexpr (has_fields<T>) {
    codes.push(code<T> | kStruct);
    describe_fields<T>(codes);
    codes.push(kEnd);
  } else {
    codes.push(code<T>);
  }
}

// One with too many fields is given as a whole.
template <typename T>
__device__ constexpr auto description() {
  if constexpr (has_fields<T>) {
    Codes codes{};
    describe<T>(codes);
    return codes.count <= kMostCodes ? codes : Codes{{code<T>}, 1};
  } else {
    return code<T>;
  }
}

template <auto... Descriptions>
struct List {};

template <typename... Parameters>
__device__ List<description<Parameters>()...> of(void (*)(Parameters...));

#else  // Fields cannot be told before C++20.

template <Code... Codes>
struct List {};

template <typename... Parameters>
__device__ List<code<Parameters>...> of(void (*)(Parameters...));

#endif

template <typename>
__global__ void probe() {}

}  // namespace flodl_signature
