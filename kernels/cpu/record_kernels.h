// Runs one of a list of traced steps on blocks of numbers. The first block may be a table, stored by field. Output k of
// a step goes to INDEX[k] of BLOCK[k]; the first TABLE_OUTPUTS outputs belong to the first block.
enum Loop { ONCE, EACH_ROW, SEQUENTIAL };
template <int NUMBER> struct Step;
struct Scratch {};

template <Loop> struct PackOf {
  using Type = double;
};
template <> struct PackOf<EACH_ROW> {
  using Type = Lanes<double>;
};

template <class Step> OUT_OF_LINE void run_step(const Arguments& arguments) {
  double* blocks[6];
  memcpy(blocks, &arguments.block0, sizeof blocks);
  const auto evaluate = [&](const auto* first, auto* result) INLINED {
    Step::evaluate(first, blocks[1], blocks[2], blocks[3], blocks[4], blocks[5], result);
  };
  const auto store = [&](int first, auto value) INLINED {
    NO_UNROLL for (int k = first; k < Step::OUTPUTS; ++k) blocks[Step::BLOCK[k]][Step::INDEX[k]] = value(k);
  };
  if constexpr (Step::LOOP == ONCE) {
    double result[Step::OUTPUTS];
    evaluate(blocks[0], result);
    store(0, [&](int k) { return result[k]; });
  } else {
    using Pack = typename PackOf<Step::LOOP>::Type;
    Pack* table = reinterpret_cast<Pack*>(blocks[0]);
    constexpr int LANES = LANES_OF<Pack>;
    const long long stride = arguments.stride / LANES, packs = (arguments.rows + LANES - 1) / LANES;
    Pack sums[Step::OUTPUTS] = {};
    for (long long pack = 0; pack < packs; ++pack) {
      Pack row[Step::WIDTH], result[Step::OUTPUTS];
      UNROLL for (const int field : Step::READ) if (field >= 0) row[field] = table[field * stride + pack];
      evaluate(row, result);
      UNROLL for (int k = 0; k < Step::TABLE_OUTPUTS; ++k) table[Step::INDEX[k] * stride + pack] = result[k];
      if constexpr (Step::LOOP == SEQUENTIAL) store(Step::TABLE_OUTPUTS, [&](int k) { return result[k]; });
      else
        for (int k = Step::TABLE_OUTPUTS; k < Step::OUTPUTS; ++k) sums[k] += result[k];
    }
    if constexpr (Step::LOOP == EACH_ROW) store(Step::TABLE_OUTPUTS, [&](int k) { return Team::reduce_sum(sums[k]); });
  }
}

template <int NUMBER = 0> FUNCTION void run(const Arguments& arguments, Scratch& scratch, int, int) {
  if (arguments.step == NUMBER) run_step<Step<NUMBER>>(arguments);
  else if constexpr (NUMBER + 1 < STEPS) run<NUMBER + 1>(arguments, scratch, 0, 1);
}
