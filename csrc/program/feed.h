// Brings a call the chunks that are on disk, and tells a trace what the call is doing.
#pragma once

#include "../reader.h"
#include "abi.h"

namespace tt {

struct Feed {
    tt_reader* reader;  // Null if nothing is on disk.
    tt_observer observer;
    int64_t first_weight;  // The weights count on from one pass to the next.

    void tell(int64_t event, int64_t weight) const {
        if (observer) observer(event, first_weight + weight);
    }

    // The lane's next chunk, which is of this weight. Null if it cannot be read.
    uint8_t* take(tt_reader::Lane lane, int64_t weight) const {
        tell(TT_WAITS, weight);
        return reader->take(lane);
    }
};

}  // namespace tt
