// BLAKE2b with a digest of 8 bytes (RFC 7693), on one text in each lane of a vector.
#pragma once

#include <algorithm>
#include <cstring>

#include "floats.h"

namespace tfl {

// AVX-512 has the registers for two vectors of state, so that one works while the other waits.
constexpr int kTexts = kLanes == 16 ? 16 : kLanes / 2;

// The word that starts at `at`, filled up with zeros beyond `end`. It reads only the text's bytes.
inline uint64_t WordOf(const char* text, int64_t at, int64_t end) {
  uint64_t word = 0;
  if (end < 8) {
    for (int64_t i = 0; i < end; ++i) word |= uint64_t{uint8_t(text[i])} << 8 * i;
    return word;
  }
  const int64_t start = std::min(at, end - 8);
  std::memcpy(&word, text + start, 8);
  return word >> 8 * (at - start);
}

// Text `i` runs from `offsets[i]` to `offsets[i + 1]`. There are at most `kTexts`.
inline void Blake2b(const char* data, const int64_t* offsets, int count, uint64_t* digests) {
  using Words = VectorOf<uint64_t, kTexts>::type;
  constexpr uint64_t kStart[] = {0x6A09E667F3BCC908, 0xBB67AE8584CAA73B, 0x3C6EF372FE94F82B,
                                 0xA54FF53A5F1D36F1, 0x510E527FADE682D1, 0x9B05688C2B3E6C1F,
                                 0x1F83D9ABFB41BD6B, 0x5BE0CD19137E2179};
  // Each round's order of the message's words, a hexadecimal digit for each.
  constexpr uint64_t kOrders[] = {0x0123456789ABCDEF, 0xEA489FD61C02B753, 0xB8C052FDAE367194,
                                  0x7931DCBE265A40F8, 0x905724AFE1BC683D, 0x2C6A0B834D75FE19,
                                  0xC51FED4A0763928B, 0xDB7EC13950F4862A, 0x6FE9B308C2D714A5,
                                  0xA2847615FB9E3CD0};
  Words h[8], v[16], done{}, is_last{};
  for (int i = 0; i < 8; ++i) h[i] = Words{} + (kStart[i] ^ (i ? 0 : 0x01010008));
  for (int64_t at = 0, left = count; left; at += 128) {
    Words message[16] = {};
    for (int text = 0; text < count; ++text) {
      const int64_t length = offsets[text + 1] - offsets[text], end = std::min(length, at + 128);
      for (int64_t i = at; i < end; i += 8) {
        message[i / 8 % 16][text] = WordOf(data + offsets[text], i, end);
      }
      done[text] = end;
      is_last[text] = length == end && (length > at || !at) ? ~0ull : 0;
    }
    for (int i = 0; i < 8; ++i) v[i] = h[i], v[i + 8] = Words{} + kStart[i];
    v[12] ^= done, v[14] ^= is_last;
#pragma GCC unroll 192
    for (int i = 0; i < 12 * 16; ++i) {  // half of the function G, on a column or a diagonal
      const int column = i % 4, half = i / 4 % 2, slant = i / 8 % 2;
      const int first = half ? 16 : 32, second = half ? 63 : 24,
                place = 8 * slant + 2 * column + half;
      Words &a = v[column], &b = v[4 + (column + slant) % 4];
      Words &c = v[8 + (column + 2 * slant) % 4], &d = v[12 + (column + 3 * slant) % 4];
      d ^= a = a + message[kOrders[i / 16 % 10] >> (60 - 4 * place) & 15] + b;
      b ^= c += d = d >> first | d << (64 - first);
      b = b >> second | b << (64 - second);
    }
    for (int i = 0; i < 8; ++i) h[i] ^= v[i] ^ v[i + 8];
    for (int text = 0; text < count; ++text) {
      if (is_last[text]) digests[text] = __builtin_bswap64(h[0][text]), --left;
    }
  }
}

}  // namespace tfl
