"""The numbers that choose between kernels and XLA, and how far XLA ranks a row whose k is data.

They hold on every device.
"""

# Each tier is one more top-k to compile, so there are two below the whole row: a fixed one, and a
# share of the row.
FIRST_TIER = 128
ROW_OVER_LAST_TIER = 16
# A tier within this factor of the next would save too little.
MIN_TIER_STEP = 4
# A larger bound shares more compilations among eager calls, and ranks more than they need.
MIN_EAGER_BOUND = 8

# A merge through top_k sorts its entries by index. With so many, it first drops those that lose.
MIN_NUMBERED_TO_THIN = 2**16
NUMBERED_PER_WINNER_TO_THIN = 8

# A mask's or a sampler's kernel has one cluster for each row, so this few leave most of a GPU idle.
MAX_FEW_ROWS = 8
# From this length on, a mask of so few rows is quicker through top_k, if k is a small part of it.
MIN_GIANT_ROW = 2**21
MIN_GIANT_ROW_OVER_K = 16
# With this length for every one of them, the samplers filter on the grid. It is past the largest
# vocabularies, where a traced top_k is most often small and far quicker on a cluster.
MIN_GRID_FILTER_ROW = 3 << 17
# So is a top_k that is known to be up to this.
MAX_LISTED_SURVIVORS = 2**12
# From this length on, a draw or log_probs with min_p alone is quicker in XLA.
MIN_GIANT_UNRANKED_ROW = 2**19
# And from this one, log_probs with no filter.
MIN_GIANT_UNFILTERED_ROW = 2**20 + 1

# With no filter, the sampler's kernel skips most of the noise's arithmetic. That outweighs its
# fixed costs only with rows this long, and more entries than this.
MIN_UNFILTERED_ROW_FOR_KERNEL = 2**14
MAX_UNFILTERED_ENTRIES_FOR_XLA = 2**22
# Up to this many, its blocks must also fill this part of their waves, in clusters that are small
# enough to spread evenly. The last two numbers follow cuda/ops/logits/logits.h on an H100.
MAX_UNEVEN_ENTRIES_FOR_XLA = 20 << 20
MIN_EVEN_LOAD = 0.8
MAX_EVEN_CLUSTER = 2
DRAWN_ENTRIES_PER_BLOCK = 14 * 5461
MULTIPROCESSORS = 132
# With min_p alone, it skips nearly all of that.
MAX_MIN_P_ENTRIES_FOR_XLA = 2**21

# Rows too long for log_probs to hold in registers, and too short to repay a block's fixed costs.
# That counts once there are more of them than run at once.
MIDDLING_LOG_PROBS_ROWS = range(2049, 6144)
MAX_MIDDLING_ROWS_FOR_KERNEL = 512

# As in cuda/ops/logits/logits.h. With min_p alone, XLA finds a longer row's best entry.
MAX_WHOLE_ROW_TO_DIVIDE = 2**14

# XLA's reduction over ranks is quicker unless the columns are adjacent and, past a few ranks, many.
# With few entries, only the number of launches counts.
MAX_FEW_RANKS = 16
MAX_ENTRIES_FOR_ANY_COLUMNS = 2**17
MIN_ADJACENT_COLUMNS = 512
MIN_COLUMNS_PER_RANK = 64
# XLA may give all of so many ranks to one thread or a few, if they are not the last axis.
SERIAL_RANKS = range(33, 4097)
# It gives few threads to a small array of up to so many adjacent columns and so many ranks.
MAX_THIN_COLUMNS = 8
MAX_THIN_RANKS = 2**14
# So few adjacent columns would leave a GPU's lanes idle, so the reference puts ranks abreast.
# What is left of the axis must be long enough for XLA to share it among blocks.
COLUMNS_FOR_RANKS_ABREAST = 3, 5, 6, 7
RANKS_ABREAST = 16
MIN_RANKS_TO_GO_ABREAST = 2**17
# On a CPU, from so many on, it pays to find the rank alone, and then to fetch its value.
MIN_RANKS_FOR_CPU_ARGMAX = 10
# The CPU's log_probs applies min-p to rows this long. cpu/summarise.cc does not to any shorter.
MIN_CPU_ROW_FOR_MIN_P = 97
# On a CPU, the noise of a longer row fills vectors by itself.
MAX_CPU_ROW_DRAWN_ABREAST = 31
