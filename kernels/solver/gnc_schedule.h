// The state of graduated non-convexity between its weighted solves. advance_schedule in solver/gnc.py holds the rule.

// Every thread has its own copy, and all pass the same values.
struct GncSchedule {
  double mu = 0;  // 0 for the first solve, in which every weight is 1
  double previous_cost = 0;
  int step = 0;
  bool has_converged = false;

  // Takes a solve's weighted cost and, after the first solve, its maximum error. Returns whether to solve again.
  FUNCTION bool advance(const Options& options, double cost, double max_error) {
    const double progress[] = {
        double(step), mu, cost, previous_cost, max_error, options.mu_step, double(options.max_steps)};
    double result[3];
    GncLoss::advance_schedule(progress, result);
    mu = result[0], has_converged = result[1] != 0, previous_cost = cost;
    if (result[2] != 0) return false;
    ++step;
    return true;
  }
};
