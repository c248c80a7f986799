// A test double of the Poplar calls that the ops use. A tensor is a list of cells on the host.
#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace poplar {

enum class Type { Bool, Half, Float };
constexpr Type BOOL = Type::Bool, HALF = Type::Half, FLOAT = Type::Float;

struct OptionFlags {};
struct DebugContext {
  DebugContext() = default;
  DebugContext(const DebugContext &) = delete;
};

} // namespace poplar

namespace standin {

using Shape = std::vector<std::size_t>;

enum class Role : char { Variable, Constant, Input };

struct Cell {
  float value;
  Role role;
  bool mapped;
};
using Cells = std::vector<Cell *>;

void require(bool condition, const std::string &fault);
/// The nearest value that the type holds.
float rounded(float value, poplar::Type type);
std::size_t product(const Shape &shape, std::size_t first = 0);

/// What has been built since the tests last cleared it, by name.
std::map<std::string, std::size_t> &counters();

} // namespace standin

namespace poplar {

class Tensor {
public:
  Tensor() = default;
  Tensor(Type type, standin::Shape shape, standin::Cells cells);

  Type elementType() const { return type_; }
  standin::Shape shape() const { return shape_; }
  std::size_t dim(unsigned axis) const { return shape_.at(axis); }
  Tensor reshape(const standin::Shape &shape) const;
  Tensor dimShuffle(const std::vector<unsigned> &order) const;
  Tensor slice(std::size_t begin, std::size_t end, unsigned axis) const;
  Tensor broadcast(unsigned count, unsigned axis) const;
  /// Whether it has no constant, and no cell twice.
  bool isParallelWriteable() const;

  /// Not in Poplar.
  const standin::Cells &cells() const;

private:
  Type type_{};
  standin::Shape shape_;
  std::shared_ptr<const standin::Cells> cells_;
};

Tensor concat(const std::vector<Tensor> &parts, unsigned axis);
Tensor concat(const Tensor &first, const Tensor &second, unsigned axis);

class Graph {
public:
  /// It holds NaN until it is written.
  Tensor addVariable(const Type &type, const standin::Shape &shape, const DebugContext & = {});
  Tensor addConstant(const Type &, const standin::Shape &, float value, const DebugContext & = {});
  Tensor addConstant(const Type &, const standin::Shape &, const float *,
                     const DebugContext & = {});
  Tensor addConstant(const Type &, const standin::Shape &, const bool *, const DebugContext & = {});

  /// Not in Poplar, where the engine checks this.
  void requireMapped() const;

private:
  std::deque<std::vector<standin::Cell>> storage_;
};

namespace program {

using Program = std::function<void()>;

class Copy : public Program {
public:
  Copy(const Tensor &from, const Tensor &to, bool dontOutline = false, const DebugContext & = {});
};

class WriteUndef : public Program {
public:
  WriteUndef(const Tensor &tensor, const DebugContext & = {});
};

class Sequence {
public:
  void add(const Program &step) { steps_.push_back(step); }
  /// Not in Poplar, where the engine does this.
  void run() const;

private:
  std::vector<Program> steps_;
};

} // namespace program
} // namespace poplar
