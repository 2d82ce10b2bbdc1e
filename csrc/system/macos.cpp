#include <sys/stat.h>
#include <sys/sysctl.h>

#include "posix.h"

namespace tt::system {

bool file_version(int64_t file, uint64_t* version) {
    struct stat status;
    if (fstat(int(file), &status) != 0) return false;
    *version = uint64_t(status.st_size) + nanoseconds(status.st_mtimespec) + nanoseconds(status.st_ctimespec);
    return true;
}

bool has_arm_dot_product() {
    int has = 0;
    size_t size = sizeof has;
    return sysctlbyname("hw.optional.arm.FEAT_DotProd", &has, &size, nullptr, 0) == 0 && has;
}

}  // namespace tt::system
