// The sensor, with a thread for each pixel. It follows `light.rs`, `draws.rs` and `block.rs` step by
// step, and is compiled without fused multiply-adds so that it rounds as they do.

#include <flodl.cuh>

__device__ float linear(uint8_t level, const float* table, bool&) { return table[level]; }

__device__ float linear(float value, const float*, bool& is_valid) {
  is_valid &= value >= 0.0f && value <= 1.0f;
  if (value <= 0.04045f) return value / 12.92f;
  // In double and then rounded, which is nearest to what the host's `powf` and `logf` give.
  return pow(double{(value + 0.055f) / 1.055f}, double{2.4f});
}

// A light is a luma and a level. `summary` gets the largest change, and 1 for an invalid value;
// floats that are not negative are in the order of their bits.
template <typename T>
__global__ void expose(const T* values, const float* table, const float2* thresholds,
                       const float2* before, float2* frame, float* summary, int64_t pixels,
                       int64_t channels) {
  float change = 0.0f;
  bool is_valid = true;
  for (int64_t pixel : flodl::indices(pixels)) {
    const T* own = values + pixel * channels;
    const float red = linear(own[0], table, is_valid);
    const float green = channels == 3 ? linear(own[1], table, is_valid) : red;
    const float blue = channels == 3 ? linear(own[2], table, is_valid) : red;
    const float luma = 0.2126f * red + 0.7152f * green + 0.0722f * blue;
    const float lit = 255.0f * luma;
    const float level = lit <= 20.0f ? lit * (2.9957323f / 20.0f) : float(log(double{lit}));
    frame[pixel] = {luma, level};
    if (before) change = fmaxf(change, fabsf(level - before[pixel].y) / thresholds[pixel].y);
  }
  for (int distance = 16; distance > 0; distance /= 2) {
    change = fmaxf(change, __shfl_xor_sync(0xffffffff, change, distance));
  }
  if (threadIdx.x % 32 == 0) atomicMax(reinterpret_cast<int*>(summary), __float_as_int(change));
  if (!is_valid) atomicExch(summary + 1, 1.0f);
}

__device__ uint64_t field(uint64_t key, uint64_t value) {
  uint64_t bits = key + (value + 1) * 0x9e3779b97f4a7c15UL;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9UL;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111ebUL;
  return bits ^ bits >> 31;
}

__device__ double uniform(uint64_t key, bool is_on) {
  return (double(uint32_t(is_on ? key >> 32 : key)) + 0.5) / 4294967296.0;
}

__global__ void draw_thresholds(float2* thresholds, int64_t pixels, uint64_t frame_key, float off,
                                float on, float mismatch) {
  for (int64_t pixel : flodl::indices(pixels)) {
    const uint64_t key = field(frame_key, pixel);
    const double radius = sqrt(-2.0 * log(uniform(key, false)));
    const double angle = 6.283185307179586 * uniform(key, true);
    const auto draw = [&](float nominal, double direction) {
      return fmaxf(fmaxf(nominal + mismatch * float(radius * direction), nominal / 10.0f), 0.001f);
    };
    thresholds[pixel] = {draw(off, sin(angle)), draw(on, cos(angle))};
  }
}

// A memory is a filter and a reference. `wanted` counts every event, with room or without.
__global__ void sense(const float2* thresholds, const float2* old_frame, const float2* new_frame,
                      const float2* memories, const int64_t* last_events, float2* new_memories,
                      int64_t* new_last_events, int64_t* events, unsigned long long* wanted,
                      int64_t capacity, int64_t pixels, int64_t row, uint32_t y_shift,
                      uint32_t time_shift, uint64_t frame_key, int64_t duration, uint32_t steps,
                      uint32_t first_step, uint32_t end_step, uint32_t refractory, float cutoff,
                      float leak, float shot_noise, bool is_exact) {
  for (int64_t pixel : flodl::indices(pixels)) {
    const float2 threshold = thresholds[pixel], old_light = old_frame[pixel];
    const float2 new_light = new_frame[pixel];
    const uint64_t pixel_key = field(frame_key, pixel);
    const int64_t place = pixel / row << y_shift | pixel % row << 1;
    const auto boundary = [&](uint32_t step) { return int64_t(double(duration) * step / steps); };
    float filter = memories[pixel].x, reference = memories[pixel].y;
    int64_t last_event = last_events[pixel], end = boundary(first_step);

    for (uint32_t step = first_step; step < end_step; ++step) {
      const int64_t start = end;
      end = boundary(step + 1);
      const double width = end - start;
      const float share = float(step + 1) / float(steps), seconds = width / 1e6;
      const float level = old_light.y + (new_light.y - old_light.y) * share;
      const float luma = old_light.x + (new_light.x - old_light.x) * share;
      const float carried = filter - reference;
      if (cutoff > 0.0f) {
        const float time_constant = 1.0f / (6.2831855f * cutoff * (0.1f + 0.9f * luma));
        filter += fminf(seconds / time_constant, 1.0f) * (level - filter);
      } else {
        filter = level;
      }
      reference -= threshold.y * leak * seconds;

      const auto emit = [&](double when, bool is_on) {
        const int64_t time = start + int64_t(width * when);
        if (refractory != 0 && time - last_event < refractory) return;
        last_event = time;
        const int64_t slot = atomicAdd(wanted, 1ULL);
        if (slot < capacity) events[slot] = time << time_shift | place | is_on;
      };
      const float difference = filter - reference, size = fabsf(difference);
      const bool is_on = difference > 0.0f;
      const float contrast = is_on ? threshold.y : threshold.x, sign = is_on ? 1.0f : -1.0f;
      if (size >= contrast) {
        const float crossings = floorf(size / contrast), from = is_exact ? sign * carried : 0.0f;
        for (float crossing = 1.0f; crossing <= fminf(crossings, MOST_CROSSINGS); ++crossing) {
          const float when = size > from ? (crossing * contrast - from) / (size - from) : 0.0f;
          emit(fminf(fmaxf(when, 0.0f), 1.0f), is_on);
        }
        reference += sign * crossings * contrast;
      }

      const double expected = shot_noise * (1.0f - 0.75f * luma) * seconds / 2.0f;
      const uint64_t key = field(pixel_key, step);
      const auto fires = [&](bool is_on) {
        const double draw = uniform(key, is_on);
        return draw < expected && draw < -expm1(-expected);
      };
      const bool off_fires = fires(false), on_fires = fires(true);
      if (off_fires || on_fires) {
        const uint64_t times = field(key, NOISE_TIMES);
        const bool on_is_first = uniform(times, true) < uniform(times, false);
        if (on_fires && on_is_first) emit(uniform(times, true), true);
        if (off_fires) emit(uniform(times, false), false);
        if (on_fires && !on_is_first) emit(uniform(times, true), true);
      }
    }
    new_memories[pixel] = {filter, reference};
    new_last_events[pixel] = end_step < steps ? last_event : max(last_event - duration, -(1L << 62));
  }
}
