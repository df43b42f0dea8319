// The matrices a and b, as the main loops of SM90 and SM100 take them.
#pragma once

#include "launch.hpp"
#include "sm90_visitor.hpp"

namespace evt::sm90 {

// The strides of a along (m, k, l), and of b along (n, k, l).
using KMajor = RowMajor;
using MNMajor = ColumnMajor;

template <class Element, class Stride>
void set_operand(Element const*& data, Stride& stride, Operand const& operand) {
  data = static_cast<Element const*>(operand.data);
  cute::get<std::is_same_v<Stride, KMajor> ? 0 : 1>(stride) = operand.stride;
  cute::get<2>(stride) = operand.batch_stride;
}

template <class MainloopArguments>
void set_operands(MainloopArguments& args, Problem const& problem) {
  set_operand(args.ptr_A, args.dA, problem.a);
  set_operand(args.ptr_B, args.dB, problem.b);
}

}  // namespace evt::sm90
