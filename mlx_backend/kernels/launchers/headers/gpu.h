// How a GPU shares out a tile. 32 threads form teams of LANES, and the teams take rows in turn.
// Neighbouring threads read neighbouring elements.
#define COLUMNS_HELD ((WIDTH + LANES - 1) / LANES)
#define FIRST_LANE (lane == 0)
#define SCALAR_FLAG(name, condition) const bool name = bool(condition)

// A block is one row.
#define BLOCK 1
#define FOR_BLOCKS for (int64_t block = first_row + team; block < end_row; block += 32 / LANES)
#define FOR_ROWS(hint) for (int at = 0; at < BLOCK; at++)

#define FOR_COLUMNS(hint) \
  for (int turn = 0, column = lane; turn < COLUMNS_HELD; turn++, column += LANES) \
    if (column < width)

// Afterwards every lane of the team has the team's total.
#define ACROSS_LANES(total, combined) \
  for (int distance = LANES / 2; distance > 0; distance /= 2) { \
    const auto other = refopt::exchange<LANES>(total, distance); \
    total = combined; \
  }
