// Applies a traced function to each row. The buffer holds the shared values, then each input array, then each output
// array. A list of widths ends with a zero.
struct Scratch {};

// Calls visit(k, value) for each number of one row, where k counts through all the arrays.
template <int N, class F>
FUNCTION void for_each_value(const int (&widths)[N], double* arrays, long long rows, long long row, F visit) {
  int first = 0;
  UNROLL for (int array = 0; array < N - 1; first += widths[array++]) for (int k = 0; k < widths[array]; ++k)
      visit(first + k, arrays[first * rows + row * widths[array] + k]);
}

FUNCTION void run(const Arguments& arguments, Scratch&, int, int) {
  const long long rows = arguments.rows;
  double* shared = static_cast<double*>(arguments.values);
  double* inputs = shared + SHARED;
  double* outputs = inputs + rows * INPUTS;
  constexpr int LANES = LANES_OF<Lanes<double>>;
  for (long long first = 0; first < rows; first += LANES) {
    Lanes<double> row[INPUTS], result[OUTPUTS];
    for (int l = 0; l < LANES; ++l)
      for_each_value(INPUT_WIDTHS, inputs, rows, minimum(first + l, rows - 1),
                     [&](int k, double value) INLINED { row[k][l] = value; });
    evaluate(shared, row, result);
    for (int l = 0; l < LANES && first + l < rows; ++l)
      for_each_value(OUTPUT_WIDTHS, outputs, rows, first + l,
                     [&](int k, double& value) INLINED { value = result[k][l]; });
  }
}
