#include "reader.h"

#include <new>

#include "layout.h"

namespace {

// An expert is a short read, and a disk reaches its rate only with several of those in flight.
constexpr size_t kThreads = 6;

bool has_version(int64_t file, int64_t version) {
    uint64_t found;
    return version == 0 || (tt::system::file_version(file, &found) && int64_t(found & INT64_MAX) == version);
}

// Null unless all went well. Whatever else is wrong, `fetch` finds it and names it.
uint8_t* read_directly(const tt_chunk& chunk, uint8_t* buffer) {
    const auto [descriptor, offset, version] = chunk.place;
    if (descriptor < 0) return nullptr;
    int64_t skew = offset % TT_BLOCK_BYTES, needed = skew + chunk.nbytes;
    int64_t blocks = tt::divide_up(needed, TT_BLOCK_BYTES) * TT_BLOCK_BYTES;
    // The version is asked afterwards, since a write marks the file before it changes a byte.
    bool is_whole = tt::system::read_at(descriptor, buffer, blocks, offset - skew) >= needed;
    return is_whole && has_version(descriptor, version) ? buffer + skew : nullptr;
}

}  // namespace

tt_reader* tt_open_reader() { return new (std::nothrow) tt_reader; }

void tt_close_reader(tt_reader* reader) { delete reader; }

tt_reader::~tt_reader() {
    {
        std::lock_guard held(lock_);
        is_closing_ = true;
    }
    can_read_.notify_all();
    for (tt::system::Thread thread : threads_) tt::system::join(thread);
}

void tt_reader::begin(tt_reading& call) {
    std::lock_guard held(lock_);
    call_ = &call;
    free_slots_.assign(call.slots, call.slots + call.slot_count);
    for (Queue& queue : queues_) queue.most_slots = call.slot_count;
}

void tt_reader::keep_slots_for_picks() {
    std::lock_guard held(lock_);
    queues_[kKnown].most_slots = call_->slot_count / 2;
}

void tt_reader::ask(Lane lane, tt_chunk* chunk) {
    std::lock_guard held(lock_);
    queues_[lane].requests.push_back({chunk});
}

void tt_reader::start() {
    auto serve = [](void* self) -> void* { return static_cast<tt_reader*>(self)->serve(), nullptr; };
    std::lock_guard held(lock_);
    if (!ready_queue()) return;
    tt::system::Thread thread;
    while (threads_.size() < kThreads && tt::system::start_thread(&thread, serve, this)) {
        threads_.push_back(thread);
    }
    can_read_.notify_one();
}

uint8_t* tt_reader::take(Lane lane) {
    Queue& queue = queues_[lane];
    // Only this thread adds or removes requests.
    Request& request = queue.requests.front();
    std::unique_lock held(lock_);
    if (slot_in_use_) {
        free_slots_.push_back(slot_in_use_);
        --queues_[lane_in_use_].slots;
        if (ready_queue()) can_read_.notify_one();
    }
    while (!request.is_done) {
        // Where no thread could be started, the caller reads.
        if (!threads_.empty() || !read_one(held)) has_read_.wait(held);
    }
    uint8_t* data = request.data;
    slot_in_use_ = request.slot;
    lane_in_use_ = lane;
    queue.requests.pop_front();
    --queue.begun;
    return data;
}

void tt_reader::end() {
    std::unique_lock held(lock_);
    for (Queue& queue : queues_) {
        while (queue.requests.size() > queue.begun) queue.requests.pop_back();
    }
    has_read_.wait(held, [&] { return reading_ == 0; });
    for (Queue& queue : queues_) queue = {};
    slot_in_use_ = nullptr;
}

tt_reader::Queue* tt_reader::ready_queue() {
    for (Queue& queue : queues_) {
        bool has_slot = !free_slots_.empty() && queue.slots < queue.most_slots;
        if (has_slot && queue.begun < queue.requests.size()) return &queue;
    }
    return nullptr;
}

bool tt_reader::read_one(std::unique_lock<std::mutex>& held) {
    Queue* queue = ready_queue();
    if (!queue) return false;
    Request& request = queue->requests[queue->begun++];
    tt_chunk& chunk = *request.chunk;
    uint8_t* buffer = request.slot = free_slots_.back();
    free_slots_.pop_back();
    ++queue->slots;
    ++reading_;
    bool has_more = ready_queue();
    held.unlock();
    if (has_more) can_read_.notify_one();
    uint8_t* direct = call_->is_traced ? nullptr : read_directly(chunk, buffer);
    uint8_t* data = direct ? direct : call_->fetch(&chunk, buffer);
    held.lock();
    if (direct) call_->bytes_read += chunk.nbytes;
    request.data = data;
    request.is_done = true;
    --reading_;
    has_read_.notify_one();
    return true;
}

void tt_reader::serve() {
    std::unique_lock held(lock_);
    while (!is_closing_) {
        if (!read_one(held)) can_read_.wait(held);
    }
}
