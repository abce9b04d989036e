// How a GPU shares out a tile. 32 threads form teams of LANES, and each team takes PASSES rows.
// Neighbouring threads read neighbouring elements.
#define COLUMNS_HELD ((WIDTH + LANES - 1) / LANES)
#define FIRST_LANE (lane == 0)

#define FOR_ROWS \
  for (int64_t row = first_row + team; row < end_row; row += 32 / LANES)

#define FOR_COLUMNS(hint) \
  for (int turn = 0, column = lane; turn < COLUMNS_HELD; turn++, column += LANES) \
    if (column < width)

// Afterwards every lane of the team has the team's total.
#define ACROSS_LANES(total, combined) \
  for (int distance = LANES / 2; distance > 0; distance /= 2) { \
    const auto other = refopt::exchange<LANES>(total, distance); \
    total = combined; \
  }
