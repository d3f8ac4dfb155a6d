// Calls the methods of PyTorch's own FlightRecorder, given their addresses, as ProcessGroupNCCL
// does. That class needs a GPU; its recorder does not.
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

struct Status {
  int64_t enqueued = -1, started = -1, completed = -1;
  std::string names[3];
  size_t sizes[6];
};
using Name = std::tuple<std::string, std::string>;
using Tensors = std::vector<void*>;  // an at::Tensor is one pointer
using Id = std::optional<size_t>;
using Record = Id (*)(void*, size_t, const Name&, size_t, size_t, size_t, std::string,
                      const Tensors&, const Tensors&, void*, void*, std::chrono::milliseconds,
                      std::shared_ptr<Status>, bool);

static const Name kGroup{"3", "mesh_pp"};
static auto status = std::make_shared<Status>();

extern "C" {

void* recorder_of(void* (*get)(const std::string&), const char* backend) { return get(backend); }

void note_members(void (*note)(void*, const Name&, std::vector<uint64_t>), void* recorder) {
  note(recorder, kGroup, {2, 5, 7});
}

size_t enqueue(Record record, void* recorder, size_t collective, size_t p2p, const char* name,
               void* tensor, bool is_p2p) {
  Tensors tensors(tensor != nullptr, tensor);
  status->enqueued = is_p2p ? p2p : collective;
  return *record(recorder, 1, kGroup, collective, p2p, 0, name, tensors, tensors, nullptr, nullptr,
                 std::chrono::minutes(10), status, is_p2p);
}

void complete(void (*retire)(void*, Id, bool), void* recorder, size_t id) {
  status->completed = status->enqueued;
  retire(recorder, id, false);
}
}
