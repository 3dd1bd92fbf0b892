// The walks of ops/_tree.py, which explains them. Each takes the shape of `children` first.

struct Node { double count, mean, estimate, reward, discount; };
constexpr double LEAST_RANGE = 1e-8, LEAST_PRIOR = 1e-38;

// One node's actions. Where `visits` is 0, `q` is meaningless.
template <long A> struct Edges {
  double visits[A], q[A];

  Edges(const int32 *children, const Node *nodes) {
    for (long a = 0; a < A; a++) {
      const Node &below = nodes[children[a]];
      visits[a] = children[a] ? below.count : 0;
      q[a] = below.reward + below.discount * below.mean;
    }
  }

  void complete(const double *prior, double estimate) {
    double total = 0, weights = 0, weighted = 0;
    for (long a = 0; a < A; a++) {
      double weight = visits[a] ? maximum(prior[a], LEAST_PRIOR) : 0;
      total += visits[a], weights += weight, weighted += weight * q[a];
    }
    double mixed = (estimate + total * (weighted / maximum(weights, LEAST_PRIOR))) / (1 + total);
    for (long a = 0; a < A; a++) q[a] = visits[a] ? q[a] : mixed;
  }
};

// `score(b, node, edges)` overwrites `edges.q` with what the action is chosen by.
template <long B, long N, long A, class Score>
INLINE void descend(const int32 *children, const double *nodes, int64 *ends, Score score) {
  for (long b = 0; b < B; b++) {
    long node = 0;
    do {
      const int32 *below = children + (b * N + node) * A;
      Edges<A> edges(below, (const Node *)nodes + b * N);
      score(b, b * N + node, edges);
      long action = 0;
      for (long a = 1; a < A; a++) action = edges.q[a] > edges.q[action] ? a : action;
      ends[b] = node, ends[B + b] = action;
      node = below[action];
    } while (node);
  }
}

template <long B, long N, long A>
void descend_by_puct(const int32 *children, const double *priors, const double *nodes,
                     const double *bounds, bool per_tree, double c_init, double c_base,
                     int64 *ends) {
  descend<B, N, A>(children, nodes, ends, [&](long b, long node, Edges<A> &edges) {
    const Node &own = ((const Node *)nodes)[node];
    double low = per_tree ? bounds[2 * b] : own.mean, high = per_tree ? bounds[2 * b + 1] : own.mean;
    for (long a = 0; a < A && !per_tree; a++) {
      double known = edges.visits[a] ? edges.q[a] : own.mean;
      low = known < low ? known : low, high = known > high ? known : high;
    }
    double range = maximum(high - low, LEAST_RANGE);
    double weight = sqrt_(own.count) * (c_init + log_((own.count + c_base + 1) / c_base));
    for (long a = 0; a < A; a++) {
      double value = edges.visits[a] ? (edges.q[a] - low) / range : 0;
      edges.q[a] = value + weight * priors[node * A + a] / (1 + edges.visits[a]);
    }
  });
}

template <long B, long N, long A>
void completed_root_values(const int32 *children, const double *priors, const double *nodes,
                           double *values) {
  for (long b = 0; b < B; b++) {
    const Node *root = (const Node *)nodes + b * N;
    Edges<A> edges(children + b * N * A, root);
    edges.complete(priors + b * N * A, root->estimate);
    for (long a = 0; a < A; a++) values[b * A + a] = edges.q[a];
  }
}

template <long B, long N, long A>
void descend_by_gumbel(const int32 *children, const double *priors, const double *nodes,
                       const double *root_scores, const int64 *quota, double c_visit,
                       double c_scale, int64 *ends) {
  descend<B, N, A>(children, nodes, ends, [&](long b, long node, Edges<A> &edges) {
    const double *prior = priors + node * A, *visits = edges.visits;
    double *q = edges.q;
    edges.complete(prior, ((const Node *)nodes)[node].estimate);
    double low = q[0], high = q[0], most = 0, total = 0, sum = 0;
    for (long a = 0; a < A; a++) {
      low = q[a] < low ? q[a] : low, high = q[a] > high ? q[a] : high;
      most = visits[a] > most ? visits[a] : most, total += visits[a];
    }
    double scale = (c_visit + most) * c_scale, range = maximum(high - low, LEAST_RANGE);
    for (long a = 0; a < A; a++) q[a] = scale * (q[a] - high) / range;
    if (node == b * N) {
      for (long a = 0; a < A; a++)
        q[a] = visits[a] == quota[b] ? root_scores[b * A + a] + q[a] : -INF;
      return;
    }
    for (long a = 0; a < A; a++) sum += q[a] = q[a] ? prior[a] * exp_(q[a]) : prior[a];
    for (long a = 0; a < A; a++) q[a] = q[a] / sum - visits[a] / (1 + total);
  });
}

template <long B, long N, long A>
void back_up(int32 *children, double *nodes, int32 *parents, double *bounds, const int64 *ends,
             const double *leaves) {
  for (long b = 0; b < B; b++) {
    Node *tree = (Node *)nodes + b * N;
    long node = tree[0].count;
    double value = leaves[b];
    children[(b * N + ends[b]) * A + ends[B + b]] = node;
    parents[b * N + node] = ends[b];
    tree[node] = {0, value, value, leaves[B + b], leaves[2 * B + b]};
    for (;; node = parents[b * N + node]) {
      Node &own = tree[node];
      own.mean = (own.mean * own.count + value) / (own.count + 1);
      own.count += 1;
      if (!node) break;
      double q = own.reward + own.discount * own.mean;
      bounds[2 * b] = minimum(bounds[2 * b], q), bounds[2 * b + 1] = maximum(bounds[2 * b + 1], q);
      value = own.reward + own.discount * value;
    }
  }
}
