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

template <Code... Codes>
struct List {};

template <typename... Parameters>
__device__ List<code<Parameters>...> of(void (*)(Parameters...));

template <typename>
__global__ void probe() {}

}  // namespace flodl_signature
