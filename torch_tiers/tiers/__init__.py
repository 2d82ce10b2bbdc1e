"""Where weights live: plans, handles, prefetching and the budget. Knows no format's insides."""
