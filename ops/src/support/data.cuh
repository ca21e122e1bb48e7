// Tensors whose type a kernel learns when it runs: the other half of `Data` in gpu.rs.
//
// All threads take the same branch for it, which costs nothing beside a load. So one kernel serves
// `f32`, `f16` and `bf16`, and computes in `f32`.

#pragma once

#include "support/gpu.cuh"

enum class Type : unsigned { F32, F16, BF16, Bool, U8, I32, I64 };

struct Data {
    char *address;
    Type type;
    // The logarithm of an element's size.
    unsigned shift;

    INLINE explicit operator bool() const { return address; }
    INLINE bool is_float() const { return type <= Type::BF16; }

    template <class T>
    INLINE T *at(unsigned index) const {
        return reinterpret_cast<T *>(address + (static_cast<size_t>(index) << shift));
    }
};

INLINE float from_f16(unsigned short bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

INLINE unsigned short to_f16(float x) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}

INLINE unsigned to_bf16(float x) {
    unsigned bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Two 16-bit floats in one word.
INLINE unsigned pair(float low, float high, Type type) {
#if __CUDA_ARCH__ >= 800
    unsigned both;
    if (type == Type::F16) {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    } else {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    }
    return both;
#else
    return type == Type::F16 ? to_f16(low) | to_f16(high) << 16 : to_bf16(low) | to_bf16(high) << 16;
#endif
}

// Neighbouring floats as they lie in memory. A thread waits for them only when it widens them, so
// it can have many loads on their way.
template <unsigned N>
struct Raw {
    unsigned words[N];
};

template <unsigned COUNT>
INLINE void read_words(const unsigned *from, unsigned *to) {
    if constexpr (COUNT >= 4) {
        EACH(i, COUNT / 4) {
            uint4 all = reinterpret_cast<const uint4 *>(from)[i];
            to[4 * i] = all.x, to[4 * i + 1] = all.y, to[4 * i + 2] = all.z, to[4 * i + 3] = all.w;
        }
    } else if constexpr (COUNT == 2) {
        uint2 all = *reinterpret_cast<const uint2 *>(from);
        to[0] = all.x, to[1] = all.y;
    } else {
        to[0] = *from;
    }
}

template <unsigned COUNT>
INLINE void write_words(const unsigned *from, unsigned *to) {
    if constexpr (COUNT >= 4) {
        EACH(i, COUNT / 4) {
            const unsigned *part = from + 4 * i;
            reinterpret_cast<uint4 *>(to)[i] = {part[0], part[1], part[2], part[3]};
        }
    } else if constexpr (COUNT == 2) {
        *reinterpret_cast<uint2 *>(to) = {from[0], from[1]};
    } else {
        *to = from[0];
    }
}

// Floats that are 0 or 1 apart.
template <unsigned N>
INLINE Raw<N> fetch(Data data, unsigned at, unsigned step = 1) {
    Raw<N> raw = {};
    if (N == 1 || step == 0) {
        raw.words[0] = data.type == Type::F32 ? *data.at<unsigned>(at) : *data.at<unsigned short>(at);
    } else if (data.type == Type::F32) {
        read_words<N>(data.at<unsigned>(at), raw.words);
    } else {
        read_words<N / 2>(data.at<unsigned>(at), raw.words);
    }
    return raw;
}

template <unsigned N>
INLINE Floats<N> widen(const Raw<N> &raw, Type type, unsigned step = 1) {
    Floats<N> all;
    if (type == Type::F32) {
        EACH(i, N) all[i] = __uint_as_float(raw.words[i]);
    } else if (type == Type::F16) {
        EACH(i, N) all[i] = from_f16(raw.words[i / 2] >> i % 2 * 16);
    } else {
        EACH(i, N) all[i] = __uint_as_float(i % 2 ? raw.words[i / 2] & ~0xffff : raw.words[i / 2] << 16);
    }
    return step == 0 ? repeat<N>(all[0]) : all;
}

template <unsigned N>
INLINE Floats<N> load(Data data, unsigned at, unsigned step = 1) {
    return widen(fetch<N>(data, at, step), data.type, step);
}

template <unsigned N>
INLINE void store(Data data, unsigned at, Floats<N> all) {
    unsigned words[N];
    if (data.type == Type::F32) {
        EACH(i, N) words[i] = __float_as_uint(all[i]);
        write_words<N>(words, data.at<unsigned>(at));
    } else if constexpr (N == 1) {
        *data.at<unsigned short>(at) = data.type == Type::F16 ? to_f16(all[0]) : to_bf16(all[0]);
    } else {
        if (data.type == Type::F16) {
            EACH(i, N / 2) words[i] = pair(all[2 * i], all[2 * i + 1], Type::F16);
        } else {
            EACH(i, N / 2) words[i] = pair(all[2 * i], all[2 * i + 1], Type::BF16);
        }
        write_words<N / 2>(words, data.at<unsigned>(at));
    }
}

// An integer or a boolean.
INLINE long long load_integer(Data data, unsigned at) {
    if (data.type == Type::I64) return *data.at<long long>(at);
    if (data.type == Type::I32) return *data.at<int>(at);
    unsigned char byte = *data.at<unsigned char>(at);
    return data.type == Type::Bool ? byte != 0 : byte;
}

// The low bits of any element.
INLINE unsigned long long load_bits(Data data, unsigned at) {
    if (data.shift == 2) return *data.at<unsigned>(at);
    if (data.shift == 1) return *data.at<unsigned short>(at);
    return data.shift == 0 ? *data.at<unsigned char>(at) : *data.at<unsigned long long>(at);
}

INLINE void store_bits(Data data, unsigned at, unsigned long long bits) {
    if (data.shift == 2) {
        *data.at<unsigned>(at) = bits;
    } else if (data.shift == 1) {
        *data.at<unsigned short>(at) = bits;
    } else if (data.shift == 0) {
        *data.at<unsigned char>(at) = bits;
    } else {
        *data.at<unsigned long long>(at) = bits;
    }
}

// Copies one element of any type, or a quad, which may repeat one element.
template <unsigned N>
INLINE void move(Data from, unsigned source, Data to, unsigned place, unsigned step = 1) {
    const auto copy = [&](auto count) {
        unsigned words[count.LANES];
        read_words<count.LANES>(from.at<unsigned>(source), words);
        write_words<count.LANES>(words, to.at<unsigned>(place));
    };
    if (N == 1 || step == 0) {
        unsigned long long bits = load_bits(from, source);
        ROLLED for (unsigned i = 0; i < N; i++) store_bits(to, place + i, bits);
    } else if (from.shift == 2) {
        copy(Width<4>());
    } else if (from.shift == 1) {
        copy(Width<2>());
    } else if (from.shift == 0) {
        copy(Width<1>());
    } else {
        copy(Width<8>());
    }
}
