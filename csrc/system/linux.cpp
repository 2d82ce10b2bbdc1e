#include <sys/auxv.h>
#include <sys/stat.h>

#include "posix.h"

namespace tt::system {

bool file_version(int64_t file, uint64_t* version) {
    struct stat status;
    if (fstat(int(file), &status) != 0) return false;
    *version = uint64_t(status.st_size) + nanoseconds(status.st_mtim) + nanoseconds(status.st_ctim);
    return true;
}

bool has_arm_dot_product() {
#if defined(__aarch64__)
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
    return false;
#endif
}

}  // namespace tt::system
