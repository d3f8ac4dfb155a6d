// A stand-in for NVIDIA's libnvidia-ml.so.1, with two GPUs. Variables say how it behaves:
// NVML_PID is the process that it lists on GPU 1; NVML_ECC and NVML_XID are that GPU's errors;
// with NVML_LOST, that GPU has fallen off the bus. -DOLD_DRIVER leaves newer functions out.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7, TIMEOUT = 10, GPU_IS_LOST = 15 };

typedef struct { int index, has_told; } Device;
typedef struct { Device* device; } EventSet;
static Device devices[2] = {{0}, {1}};

static long setting(const char* name) { return getenv(name) ? atol(getenv(name)) : 0; }

int nvmlInitWithFlags(unsigned flags) { return setting("NVML_INIT_ERROR"); }
int nvmlShutdown(void) { return SUCCESS; }
const char* nvmlErrorString(int error) { return "an error"; }
int nvmlDeviceGetCount_v2(unsigned* count) { *count = 2; return SUCCESS; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device** device) {
  *device = &devices[index];
  return index == 1 && setting("NVML_LOST") ? GPU_IS_LOST : SUCCESS;
}

int nvmlDeviceGetName(Device* device, char* name, unsigned size) {
  snprintf(name, size, "Stand-in");
  return SUCCESS;
}

int nvmlDeviceGetUUID(Device* device, char* uuid, unsigned size) {
  snprintf(uuid, size, "GPU-%d", device->index);
  return SUCCESS;
}

// Unlike the index, as on real hosts.
int nvmlDeviceGetMinorNumber(Device* device, unsigned* minor) {
  *minor = 5 - device->index;
  return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(Device* device, unsigned rates[2]) {
  rates[0] = 100 * device->index;
  return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(Device* device, uint64_t total_free_used[3]) {
  memcpy(total_free_used, (uint64_t[]){80 << 20, 50 << 20, 30 << 20}, 24);
  return SUCCESS;
}

int nvmlDeviceGetTotalEccErrors(Device* device, int type, int counter, uint64_t* count) {
  *count = type == 1 && counter == 0 ? setting("NVML_ECC") : 999;
  return device->index == 1 ? SUCCESS : NOT_SUPPORTED;
}

#ifndef OLD_DRIVER
typedef struct { char old_id[16]; unsigned domain, bus, device; } Pci;
typedef struct { unsigned pid; uint64_t bytes; unsigned instance, compute_instance; } Process;
typedef struct { Device* device; uint64_t type, data; } Event;

int nvmlDeviceGetPciInfo_v3(Device* device, Pci* pci) {
  pci->bus = 0x3a + device->index;
  return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Device* device, unsigned* count, Process* list) {
  *count = device->index;
  if (!*count) return SUCCESS;
  if (!list) return INSUFFICIENT_SIZE;
  list[0] = (Process){setting("NVML_PID"), 7 << 20};
  return SUCCESS;
}

int nvmlEventSetCreate(EventSet** set) {
  *set = calloc(1, sizeof **set);
  return SUCCESS;
}

int nvmlDeviceRegisterEvents(Device* device, uint64_t types, EventSet* set) {
  set->device = device;
  return types == 8 ? SUCCESS : NOT_SUPPORTED;
}

int nvmlEventSetWait_v2(EventSet* set, Event* event, unsigned timeout_ms) {
  if (set->device->index != 1 || !setting("NVML_XID") || set->device->has_told++) return TIMEOUT;
  *event = (Event){set->device, 8, setting("NVML_XID")};
  return SUCCESS;
}
#endif
