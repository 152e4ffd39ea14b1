// Helpers of emitted CUDA that are plain C++. They follow the device's prelude and the emulator's.

DEVICE f32 widen_bf16(u16 bits) { return f32_from_bits(static_cast<u32>(bits) << 16); }
