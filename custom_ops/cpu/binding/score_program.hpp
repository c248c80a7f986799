// A `score_mod`'s instructions, checked so that the kernel can follow their numbers.
#pragma once

#include "attention.hpp"

#include <vector>

namespace popsparse_py::cpu {

/// Keeps the tables alive. `given` lists Python's `Instruction`s.
struct ScoreProgramInputs {
  ScoreProgramInputs(const TensorReader &read, const AttentionInputs &in, const py::list &given) {
    using Op = ScoreInstruction::Op;
    for (const py::handle item : given) {
      const py::tuple fields = py::reinterpret_borrow<py::object>(item);
      const auto number = [&](int n) { return fields[n].cast<int>(); };
      const Operand table = read.optional("a table of score_mod", fields[5]);
      const Op op = Op(number(0));
      const Index length = table.size[3], before = instructions.size();
      const bool isArithmetic = op >= Op::LookUp, hasTable = op >= Op::ByKey && op <= Op::LookUp;
      const Index least = op == Op::ByQuery      ? in.rows + kScorePadding
                          : op == Op::ByDistance ? 2 * kScorePadding
                          : op == Op::ByKey      ? (length == 1 ? 1 : in.k.size[2])
                                                 : 1;
      table.require(DType::Float32, {in.batch, in.heads, 1, kAnySize}, true).requireContiguous();
      require(op >= Op::Score && op <= Op::Tanh && hasTable == bool(table.data));
      require(length >= least && (op != Op::LookUp || length <= 1 << 24));
      for (int n = 1; n <= 3 && isArithmetic; ++n)
        require(number(n) >= 0 && number(n) < before);
      require(isArithmetic || before + 1 < Index(given.size())); // the last one writes the scores
      instructions.push_back({op, number(1), number(2), number(3), fields[4].cast<float>(), table});
      tables.push_back(table);
    }
    require(given.empty() || in.wide == DType::Float32);
  }

  std::vector<ScoreInstruction> instructions;
  std::vector<Operand> tables;

private:
  static void require(bool condition) {
    if (!condition)
      throw py::value_error("the cpu kernels cannot run these instructions of a score_mod");
  }
};

} // namespace popsparse_py::cpu
