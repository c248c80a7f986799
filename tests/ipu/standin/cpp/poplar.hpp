// A test double of the Poplar calls that the ops use.
//
// A tensor is a view of variables on the host. Nothing is stored or listed until a program runs, so
// a graph of any size can be built, and given to the models in memory.hpp and exchange.hpp.
#pragma once

#include <algorithm>
#include <cstddef>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "patch.hpp"

namespace poplar {

class Tensor;

enum class Type { Bool, Half, Float, Int, Unsigned, UnsignedShort };
constexpr Type BOOL = Type::Bool, HALF = Type::Half, FLOAT = Type::Float, INT = Type::Int,
               UNSIGNED_INT = Type::Unsigned, UNSIGNED_SHORT = Type::UnsignedShort;

class OptionFlags {
  using Flags = std::map<std::string, std::string>;

public:
  OptionFlags() = default;
  OptionFlags(std::initializer_list<Flags::value_type> flags) : flags_(flags) {}
  void set(const std::string &key, const std::string &value) { flags_[key] = value; }
  Flags::const_iterator begin() const { return flags_.begin(); }
  Flags::const_iterator end() const { return flags_.end(); }

private:
  Flags flags_;
};

struct DebugContext {
  DebugContext() = default;
  DebugContext(const DebugContext &) = delete;
};

/// One Mk2 chip. As in PopTorch, it has 4 tiles if POPTORCH_SMALL_IPU_MODEL is set.
class Target {
public:
  Target();
  unsigned getNumTiles() const { return tiles_; }
  unsigned getBytesPerTile() const { return 624 * 1024; }
  std::size_t getTypeSize(const Type &type) const {
    return type == BOOL ? 1 : type == HALF || type == UNSIGNED_SHORT ? 2 : 4;
  }

private:
  unsigned tiles_;
};

} // namespace poplar

namespace standin {

using Shape = std::vector<std::size_t>;

struct Cell {
  double value;
};
using Cells = std::vector<Cell *>;

/// An amount for each tile.
using Load = std::vector<std::size_t>;

/// Rows of `rowLength` elements, each dealt to the tiles in pieces of `piece`, from tile 0 on.
struct Mapping {
  std::size_t rowLength = 0, piece = 0;
  bool isSliceable = false;
  /// If this gives a valid tensor, the variable has its tiles and its order in memory instead.
  std::function<poplar::Tensor()> like = {};

  std::size_t tileOf(std::size_t place) const { return place % rowLength / piece; }
  /// How many elements from this one on are neighbours on its tile.
  std::size_t restOfTile(std::size_t place) const {
    return std::min(piece - place % rowLength % piece, rowLength - place % rowLength);
  }
};

enum class Role : char { Variable, Constant, Input };

struct Variable {
  poplar::Type type;
  std::size_t size;
  Role role;
  Mapping mapping;
  std::vector<Cell> cells; ///< Empty until they are needed.
};

using Visitor = std::function<void(Variable &, Range)>;
using Tracer = std::function<void(Variable &, const Patch &)>;
struct View;
struct Traffic;

void require(bool condition, const std::string &fault);
/// The nearest value that the type holds.
double rounded(double value, poplar::Type type);
std::size_t product(const Shape &shape, std::size_t first = 0);

/// What has been built and run since the tests last cleared it, by name.
std::map<std::string, std::size_t> &counters();

} // namespace standin

namespace poplar {

class Tensor {
public:
  Tensor() = default;
  bool valid() const { return view_ != nullptr; }
  Type elementType() const { return type_; }
  standin::Shape shape() const { return shape_; }
  std::size_t dim(unsigned axis) const { return shape_.at(axis); }
  std::size_t numElements() const;
  Tensor reshape(const standin::Shape &shape) const;
  Tensor flatten() const { return reshape({numElements()}); }
  Tensor dimShuffle(const std::vector<unsigned> &order) const;
  Tensor slice(std::size_t begin, std::size_t end, unsigned axis) const;
  Tensor broadcast(unsigned count, unsigned axis) const;
  /// Stricter than Poplar: only from half to unsigned short.
  Tensor reinterpret(const Type &type) const;
  /// Stricter than Poplar: any part of a broadcast counts.
  bool containsAliases() const;
  /// Whether it has no constant, and no element twice.
  bool isParallelWriteable() const;
  /// Whether its elements follow each other in one variable.
  bool isContiguous() const;

  // The rest is not in Poplar.
  Tensor(standin::Variable &variable, standin::Shape shape);
  const standin::Cells &cells() const;
  /// Follows a patch of its elements to their variables.
  void trace(const standin::Patch &patch, const standin::Tracer &tracer) const;
  /// Names the pieces of variables that hold a range of its elements, in any order.
  void visit(standin::Range range, const standin::Visitor &visitor) const;
  /// Whether it holds an element of such a variable.
  bool holds(standin::Role role) const;
  /// Those that it was cut from.
  const std::vector<standin::Variable *> &variables() const;
  /// The variable that it is a reshape of, or null.
  standin::Variable *whole() const;

private:
  friend Tensor concat(const std::vector<Tensor> &parts, unsigned axis);
  Tensor(Type type, standin::Shape shape, standin::View view);
  const standin::View &view() const;
  /// Its element `n` is `move(n)` of this one. `move` is linear within rows of each of the lengths.
  Tensor rearranged(standin::Shape shape, standin::Shape lengths,
                    std::function<std::size_t(std::size_t)> move, bool isBroadcast = false) const;

  Type type_{};
  standin::Shape shape_;
  std::shared_ptr<const standin::View> view_;
};

Tensor concat(const std::vector<Tensor> &parts, unsigned axis);
Tensor concat(const Tensor &first, const Tensor &second, unsigned axis);

} // namespace poplar

namespace standin {

/// One call of PopLibs, or one of Poplar's own programs.
struct Step {
  enum Kind { Compute, Copy, Undefine } kind;
  std::vector<poplar::Tensor> reads;
  poplar::Tensor writes;
  std::function<void()> run;
  /// The bytes that it needs beside those tensors, if any.
  std::function<Load()> scratch;
  /// Adds what it exchanges, if anything.
  std::function<void(Traffic &)> exchange = {};
};

/// Throws unless an op may write to this.
void requireWriteable(const poplar::Tensor &tensor);

} // namespace standin

namespace poplar {
namespace program {

/// Its members are not in Poplar: a step, or else parts that run so many times.
class Program {
public:
  Program() = default;
  Program(standin::Step step) : step(std::make_shared<standin::Step>(std::move(step))) {}
  void run() const;

  std::shared_ptr<const standin::Step> step;
  std::vector<std::shared_ptr<const Program>> parts;
  std::size_t times = 1;
};

} // namespace program

struct Function {
  /// Not in Poplar.
  std::shared_ptr<const program::Program> body;
};

class Graph {
public:
  const Target &getTarget() const { return target_; }
  /// It holds NaN until it is written.
  Tensor addVariable(const Type &type, const standin::Shape &shape, const DebugContext & = {});
  template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
  Tensor addConstant(const Type &type, const standin::Shape &shape, T value,
                     const DebugContext & = {}) {
    return constant(type, shape, std::vector<double>(standin::product(shape), value));
  }
  template <class T>
  Tensor addConstant(const Type &type, const standin::Shape &shape, const T *values,
                     const DebugContext & = {}) {
    return constant(type, shape, std::vector<double>(values, values + standin::product(shape)));
  }
  Function addFunction(const program::Program &body);

  /// Not in Poplar, where the engine checks this.
  void requireMapped() const;
  /// Not in Poplar.
  const std::deque<standin::Variable> &variables() const { return variables_; }

private:
  Tensor constant(const Type &type, const standin::Shape &shape, const std::vector<double> &values);

  Target target_;
  std::deque<standin::Variable> variables_;
};

namespace program {

class Copy : public Program {
public:
  Copy(const Tensor &from, const Tensor &to, bool dontOutline = false, const DebugContext & = {});
};

class WriteUndef : public Program {
public:
  WriteUndef(const Tensor &tensor, const DebugContext & = {});
};

class Sequence : public Program {
public:
  void add(const Program &part) { parts.push_back(std::make_shared<Program>(part)); }
};

class Repeat : public Program {
public:
  Repeat(unsigned count, const Program &body, const DebugContext & = {});
};

class Call : public Program {
public:
  Call(const Function &function, const DebugContext & = {}) { parts = {function.body}; }
};

} // namespace program
} // namespace poplar
