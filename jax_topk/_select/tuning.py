"""The numbers that tune how far XLA ranks a row whose k is data. They hold on every device."""

# Each tier is one more top-k to compile, so there are two below the whole row: a fixed one, and a
# share of the row.
FIRST_TIER = 128
ROW_OVER_LAST_TIER = 16
# A tier within this factor of the next would save too little.
MIN_TIER_STEP = 4
# A larger bound shares more compilations among eager calls, and ranks more than they need.
MIN_EAGER_BOUND = 8
