// Lookups for whole batches in a store index.
#pragma once

#include <unordered_map>

#include "pipeline/sample.h"
#include "python/interpreter.h"
#include "store_index.h"

namespace featstore {

inline std::vector<int64_t> FindIds(StoreIndex& index, const std::vector<std::string_view>& ids,
                                    const std::vector<uint64_t>& hashes) {
  Require(ids.size() == hashes.size(), "each id needs its hash");
  StoreIndex::Cursor cursor(index);
  std::vector<int64_t> positions;
  positions.reserve(ids.size());
  for (size_t i = 0; i < ids.size(); ++i) {
    const std::optional<uint64_t> found = cursor.Find(ids[i], hashes[i]);
    positions.push_back(found ? static_cast<int64_t>(*found) : -1);
  }
  return positions;
}

inline py::list IdsAt(StoreIndex& index, const std::vector<uint64_t>& positions) {
  StoreIndex::Cursor cursor(index);
  py::list ids(positions.size());
  for (size_t i = 0; i < positions.size(); ++i) {
    const std::string_view id = cursor.Text(cursor.Row(positions[i]), false);
    PyObject* text = PyUnicode_DecodeUTF8(id.data(), static_cast<py::ssize_t>(id.size()), nullptr);
    if (text == nullptr) {
      PyErr_Clear();
      throw StaleIndex("an id is not UTF-8.");
    }
    ids[i] = py::reinterpret_steal<py::str>(text);
  }
  return ids;
}

inline py::tuple EntriesAt(StoreIndex& index, const std::vector<uint64_t>& positions,
                           uint64_t archive_count) {
  StoreIndex::Cursor cursor(index);
  std::unordered_map<uint32_t, size_t> numbers;
  py::list archives, file_of(positions.size()), keys(positions.size());
  std::string fingerprints;
  for (size_t i = 0; i < positions.size(); ++i) {
    const IndexRow row = cursor.Row(positions[i]);
    if (row.archive >= archive_count) throw StaleIndex("it points outside itself.");
    const auto [number, is_new] = numbers.emplace(row.archive, numbers.size());
    if (is_new) archives.append(row.archive);
    file_of[i] = number->second;
    if (i > 0 && positions[i] == positions[i - 1]) {  // as for many slices of one long array
      keys[i] = keys[i - 1];
    } else {
      const char* key = cursor.Text(row, true).data() + row.id_size;
      PyObject* text = PyUnicode_DecodeLatin1(key, row.key_size, nullptr);
      if (text == nullptr) throw py::error_already_set();
      keys[i] = py::reinterpret_steal<py::str>(text);
    }
    fingerprints.append(reinterpret_cast<const char*>(&row.fingerprint.id_hash), 8);
    fingerprints.append(reinterpret_cast<const char*>(&row.fingerprint.checksum), 4);
  }
  return py::make_tuple(archives, file_of, keys, py::bytes(fingerprints));
}

// Whether these slots have equally many frames in each of the first `count` samples.
inline bool HaveEqualFrames(StoreIndex& index, const std::vector<size_t>& slots, size_t count) {
  StoreIndex::Cursor cursor(index);
  for (size_t position = 0; position < count; ++position) {
    const IndexRow row = cursor.Row(position);
    const auto sections = SplitSampleKey(cursor.Text(row, true).substr(row.id_size));
    for (const size_t slot : slots) {
      if (slot >= sections.size() || sections[slot].slot.frames != sections[slots[0]].slot.frames) {
        return false;
      }
    }
  }
  return true;
}

// Fills an int64 for each sample of the store.
inline void FramesInSlot(StoreIndex& index, size_t slot, const py::object& frames) {
  const Numbers out(frames, true);
  StoreIndex::Cursor cursor(index);
  for (size_t position = 0; position < out.size(); ++position) {
    const IndexRow row = cursor.Row(position);
    const auto found = FindSlot(cursor.Text(row, true).substr(row.id_size), slot, nullptr);
    // Reading a sample with a malformed key reports it.
    out.Set(position, found ? found->frames : 0);
  }
}

inline void TestRange(StoreIndex& index, uint64_t offset, uint64_t size) {
  const Unlocked unlocked;
  index.Test(offset, size);
}

inline py::bytes ReadRange(StoreIndex& index, uint64_t offset, uint64_t size) {
  TestRange(index, offset, size);  // before `size` bytes are allocated
  PyObject* made = PyBytes_FromStringAndSize(nullptr, static_cast<py::ssize_t>(size));
  if (made == nullptr) throw py::error_already_set();
  auto data = py::reinterpret_steal<py::bytes>(made);
  index.Read(offset, size, reinterpret_cast<uint8_t*>(PyBytes_AsString(made)));
  return data;
}

inline void Gather(StoreIndex& index, const py::object& range_offsets,
                   const py::object& range_sizes, const py::object& joined) {
  const Numbers offsets(range_offsets), sizes(range_sizes);
  const View out(joined, true);
  Require(offsets.size() == sizes.size(), "each range needs its size");
  std::vector<std::pair<uint64_t, uint64_t>> ranges(offsets.size());
  uint64_t total = 0;
  for (size_t i = 0; i < ranges.size(); total += sizes[i++]) {
    Require(out.Holds(total, sizes[i]), "the output is too small");
    ranges[i] = {offsets[i], sizes[i]};
  }
  const Unlocked unlocked;
  index.Gather(ranges, out.data());
}

inline void BindStoreIndex(py::module_& module) {
  py::register_local_exception<StaleIndex>(module, "StaleIndex");
  py::class_<StoreIndex>(module, "IndexTables", py::module_local())
      .def(py::init([](int fd, uint64_t arrays, int bucket_bits, int block_bits,
                       const std::array<uint64_t, 4>& at, std::string_view table) {
        return std::make_unique<StoreIndex>(
            fd, IndexShape{arrays, bucket_bits, block_bits, at[0], at[1], at[2], at[3]}, table);
      }))
      .def("find", FindIds)
      .def("ids", IdsAt)
      .def("frames_in_slot", FramesInSlot)
      .def("have_equal_frames", HaveEqualFrames)
      .def("test", TestRange)
      .def("read", ReadRange)
      .def("gather", Gather)
      .def("entries", EntriesAt);
}

}  // namespace featstore
