// Looks up where the arrays of a Python list are in memory. Python's own loop takes three times as
// long, which shows with hundreds of small tensors. It calls only Python's stable interface.
struct Python {
  void* (*list_item)(void* list, long position);
  int (*get_buffer)(void* object, void* view, int flags);
  int (*is_contiguous)(void* view, char order);
  void (*release)(void* view);
};

// Returns whether all arrays are in row-major order.
extern "C" int find_addresses(const Python* python, void* list, int count, void** addresses) {
  const int WITH_STRIDES = 0x18;
  void* view[16];  // room for a Py_buffer, which starts with the address
  for (int position = 0; position < count; position++) {
    if (python->get_buffer(python->list_item(list, position), view, WITH_STRIDES)) return 0;
    const int in_order = python->is_contiguous(view, 'C');
    addresses[position] = view[0];
    python->release(view);
    if (!in_order) return 0;
  }
  return 1;
}
