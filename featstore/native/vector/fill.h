// Padding.

inline void Fill(const uint8_t* pattern, size_t size, bool is_streamed, uint8_t* out) {
  uint8_t repeated[2 * kVectorBytes];
  StoreVector(repeated, InEachBlock(pattern));
  StoreVector(repeated + kVectorBytes, InEachBlock(pattern));
  const size_t head = std::min(size, -reinterpret_cast<uintptr_t>(out) % kVectorBytes);
  std::memcpy(out, repeated, head);
  const U8 vector = LoadVector<U8>(repeated + head);
  size_t at = head;
  if (is_streamed) {
    for (; at + kVectorBytes <= size; at += kVectorBytes) StreamVector(out + at, vector);
    Fence();
  }
  for (; at + kVectorBytes <= size; at += kVectorBytes) StoreVector(out + at, vector);
  std::memcpy(out + at, repeated + head, size - at);
}
