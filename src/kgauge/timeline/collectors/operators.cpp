// An observer of torch's dispatcher. It keeps a row for each operator, autograd node and record_function range.
#include <ATen/record_function.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <atomic>
#include <cmath>
#include <cstring>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

namespace {

// RAW in operators.py has the same layout.
struct Row {
  int64_t start_ns, end_ns, sequence;
  int32_t thread, autograd_thread, name, node, scope, inputs, outputs, inputs_at, outputs_at, input_count, output_count, pad;
};

// Caller in stacks.c.
struct Caller {
  void* frame;
  int64_t node;
};

struct Open : at::ObserverContext {
  size_t row;
  uint64_t trace;
  bool nests;
  Caller outer;
};

int64_t (*stack_here)();
int64_t (*stack_enter)(Caller*);
void (*stack_leave)(const Caller*);

std::mutex lock;
std::atomic<bool> recording;
at::CallbackHandle handle;
uint64_t trace, max_rows, lost, text_count;
std::vector<Row> rows;
std::vector<uint64_t> storages;  // of each tensor that an operator took or gave, in order
std::string texts;               // names and arguments, each ended by a zero
std::unordered_map<uint64_t, int32_t> text_ids;

int64_t now_ns() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ll + now.tv_nsec;
}

// Arguments go to a Hash on every call, and to a Json only when the hash is new.
struct Hash {
  uint64_t value = 1;
  void integer(int64_t word) { value = (value ^ word) * 0x9E3779B97F4A7C15ull, value ^= value >> 29; }
  void real(double number) { integer('.'), integer(c10::bit_cast<int64_t>(number)); }
  void syntax(const char* literal) { integer(reinterpret_cast<intptr_t>(literal)); }
  void text(std::string_view text) { integer(std::hash<std::string_view>{}(text)); }
  void storage(const void* address) { storages.push_back(reinterpret_cast<uintptr_t>(address)); }
};

struct Json {
  void integer(int64_t word) { texts += std::to_string(word); }
  void real(double number) {
    char digits[32];
    snprintf(digits, sizeof digits, "%.16e", number);
    if (char* comma = strchr(digits, ',')) *comma = '.';  // the program may have set a locale
    texts += std::isnan(number) ? "NaN" : !std::isinf(number) ? digits : number > 0 ? "Infinity" : "-Infinity";
  }
  void syntax(const char* literal) { texts += literal; }
  void text(std::string_view text) {
    for (char c : text.substr(0, 256)) texts += c < ' ' || c == '"' || c == '\\' ? '?' : c;
  }
  void storage(const void*) {}
};

template <class Out, class Items, class Write>
void write_list(Out& out, const Items& items, Write write_item) {
  out.syntax("[");
  bool first = true;
  for (const auto& item : items) {
    if (!std::exchange(first, false)) out.syntax(",");
    write_item(item);
  }
  out.syntax("]");
}

template <class Out>
void write_tensor(Out& out, const c10::TensorImpl& tensor) {
  // Asking such a tensor for its sizes may throw, or run Python.
  if (tensor.is_python_dispatch() || tensor.is_nested() || tensor.has_symbolic_sizes_strides() ||
      tensor.layout() != c10::kStrided || !tensor.unsafe_storage())
    return out.syntax("{}");
  if (tensor.is_wrapped_number() && tensor.device().is_cpu()) {  // a Python number, which the dispatcher sees as a tensor
    if (tensor.dtype() == c10::kDouble) return out.real(*static_cast<const double*>(tensor.data()));
    if (tensor.dtype() == c10::kLong) return out.integer(*static_cast<const int64_t*>(tensor.data()));
    if (tensor.dtype() == c10::kBool) return out.syntax(*static_cast<const bool*>(tensor.data()) ? "true" : "false");
  }
  out.storage(tensor.unsafe_storage().unsafeGetStorageImpl());
  out.syntax("{\"dtype\":\""), out.syntax(c10::toString(tensor.dtype().toScalarType()));
  out.syntax("\",\"device\":"), out.integer(static_cast<int>(tensor.device().type()));
  out.syntax(",\"offset\":"), out.integer(tensor.storage_offset());
  out.syntax(",\"shape\":"), write_list(out, tensor.sizes(), [&](int64_t n) { out.integer(n); });
  out.syntax(",\"strides\":"), write_list(out, tensor.strides(), [&](int64_t n) { out.integer(n); });
  out.syntax(tensor.requires_grad() ? ",\"grad\":true}" : "}");
}

template <class Out>
void write_value(Out& out, const c10::IValue& value) {
  if (value.isTensor() && value.toTensor().defined()) write_tensor(out, *value.unsafeToTensorImpl());
  else if (value.isTensor() || value.isNone()) out.syntax("null");
  else if (value.isInt()) out.integer(value.toInt());
  else if (value.isDouble()) out.real(value.toDouble());
  else if (value.isBool()) out.syntax(value.toBool() ? "true" : "false");
  else if (value.isString()) out.syntax("\""), out.text(value.toStringView()), out.syntax("\"");
  else if (value.isList()) write_list(out, value.toListRef(), [&](const c10::IValue& item) { write_value(out, item); });
  else if (value.isDevice()) out.syntax("{\"device\":"), out.integer(static_cast<int>(value.toDevice().type())), out.syntax("}");
  else out.syntax("{}");
}

template <class Write>
int32_t text_id(uint64_t hash, Write write) {
  auto [entry, is_new] = text_ids.try_emplace(hash, text_count);
  if (is_new) write(), texts += '\0', text_count++;
  return entry->second;
}

using Values = c10::ArrayRef<const c10::IValue>;

int32_t describe(Values values, int32_t& at, int32_t& count) {
  auto write = [&](auto&& out) { write_list(out, values, [&](const c10::IValue& value) { write_value(out, value); }); };
  Hash hash;
  at = storages.size();
  write(hash);
  count = storages.size() - at;
  return text_id(hash.value, [&] { write(Json{}); });
}

std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& function) {
  static thread_local const int32_t thread = syscall(SYS_gettid);
  if (!recording) return nullptr;
  auto open = std::make_unique<Open>();
  const bool is_range = function.scope() == at::RecordScope::USER_SCOPE;
  const bool is_backward = function.scope() == at::RecordScope::BACKWARD_FUNCTION;
  open->nests = !is_range && !function.isAsync();  // a range may end on another thread, or out of order
  Row row{now_ns(), 0, function.seqNr(), thread};
  row.node = open->nests ? stack_enter(&open->outer) : stack_here();
  row.autograd_thread = is_backward ? function.forwardThreadId() : function.threadId();
  row.scope = is_range ? 2 : is_backward;
  row.inputs = row.outputs = -1;
  std::string_view name = function.name(), overload = function.overload_name();
  Hash hash;
  hash.text(name), hash.text(overload);

  std::lock_guard guard(lock);
  open->row = rows.size();
  open->trace = 0;
  if (!recording) return open;
  if (rows.size() == max_rows || storages.size() > 8 * max_rows) return lost++, std::move(open);
  open->trace = trace;
  row.name = text_id(hash.value, [&] { texts.append(name).append("\n").append(overload); });
  if (!is_range) row.inputs = describe(function.inputs(), row.inputs_at, row.input_count);
  rows.push_back(row);
  return open;
}

void on_end(const at::RecordFunction& function, at::ObserverContext* context) {
  auto* open = static_cast<Open*>(context);
  if (!open) return;
  if (open->nests) stack_leave(&open->outer);
  if (!recording) return;
  std::lock_guard guard(lock);
  if (!recording || open->trace != trace) return;
  Row& row = rows[open->row];
  const auto& outputs = function.outputs();
  if (!outputs.empty()) row.outputs = describe(Values(outputs.data(), outputs.size()), row.outputs_at, row.output_count);
  row.end_ns = now_ns();
}

// A data loader's workers are forked, with this observer in them.
[[maybe_unused]] const int at_fork = pthread_atfork(nullptr, nullptr, [] { recording = false, new (&lock) std::mutex; });

}  // namespace

extern "C" void kg_start(void* here, void* enter, void* leave, uint64_t most_rows) {
  stack_here = reinterpret_cast<decltype(stack_here)>(here);
  stack_enter = reinterpret_cast<decltype(stack_enter)>(enter);
  stack_leave = reinterpret_cast<decltype(stack_leave)>(leave);
  if (handle) at::removeCallback(handle);  // the parent's, in a child that was forked during a trace
  max_rows = most_rows;
  trace++;
  recording = true;
  using at::RecordScope;
  auto callback = at::RecordFunctionCallback(on_start, on_end).needsInputs(true).needsOutputs(true);
  handle = at::addGlobalCallback(callback.scopes({RecordScope::FUNCTION, RecordScope::BACKWARD_FUNCTION, RecordScope::USER_SCOPE}));
}

// `found` gets the address and the bytes of the rows, the storages and the texts, which last until kg_clear.
extern "C" uint64_t kg_stop(uint64_t found[6]) {
  at::removeCallback(std::exchange(handle, 0));
  std::lock_guard guard(lock);
  recording = false;
  auto give = [&](const auto& items) { *found++ = reinterpret_cast<uintptr_t>(items.data()), *found++ = items.size() * sizeof items[0]; };
  give(rows), give(storages), give(texts);
  return lost;
}

extern "C" void kg_clear() {
  std::lock_guard guard(lock);
  rows = decltype(rows)(), storages = decltype(storages)(), text_ids = decltype(text_ids)();
  std::string().swap(texts);
  lost = text_count = 0;
}
