// Counter-based random numbers: each is a hash of a key and an index.

FUNCTION unsigned hash_bits(unsigned bits) {
  bits = (bits ^ bits >> 16) * 0x85ebca6bu;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
  return bits ^ bits >> 16;
}

FUNCTION unsigned hash_bits(unsigned key, unsigned number) { return hash_bits(key + 0x9e3779b9u * (number + 1)); }

// A bijection on the integers of `bit_count` bits.
FUNCTION unsigned permute(unsigned index, int bit_count) {
  const unsigned mask = (1u << bit_count) - 1, shift = (bit_count + 1) / 2;
  index = (index * 0x9e3779b9u + 0x7f4a7c15u) & mask;
  index = (index ^ index >> shift) * 0x85ebca6bu & mask;
  index = (index ^ index >> shift) * 0xc2b2ae35u & mask;
  return index ^ index >> shift;
}

FUNCTION int random_index(unsigned bits, int limit) { return 1ULL * bits * unsigned(limit) >> 32; }
