// Reads chunks on threads of its own, ahead of the computation.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <vector>

#include "chunks.h"
#include "system/system.h"

struct tt_reader {
  public:
    // Each lane is taken in the order in which it was asked for.
    enum Lane {
        kPicked,  // What a router has just picked. It goes first.
        kKnown,   // What every token needs.
    };

    ~tt_reader();

    void begin(tt_reading&);
    // Leaves only half of the slots to what is known.
    void keep_slots_for_picks();
    void ask(Lane, tt_chunk*);
    // Lets the threads start on what has been asked for.
    void start();
    // The next chunk's bytes, which last until the next `take`. Null if they cannot be read.
    uint8_t* take(Lane);
    // Drops the reads that have not begun, and waits for the others.
    void end();

  private:
    struct Request {
        tt_chunk* chunk;
        uint8_t *slot = nullptr, *data = nullptr;
        bool is_done = false;
    };
    struct Queue {
        std::deque<Request> requests;
        size_t begun = 0;
        int64_t slots = 0, most_slots = 0;
    };

    Queue* ready_queue();
    bool read_one(std::unique_lock<std::mutex>&);
    void serve();

    std::vector<tt::system::Thread> threads_;
    std::condition_variable can_read_, has_read_;
    std::mutex lock_;  // Guards all below.
    tt_reading* call_ = nullptr;
    Queue queues_[2];
    std::vector<uint8_t*> free_slots_;
    uint8_t* slot_in_use_ = nullptr;
    Lane lane_in_use_ = kKnown;
    int64_t reading_ = 0;
    bool is_closing_ = false;
};
