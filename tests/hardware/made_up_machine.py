"""Writes the `proc` and `sys` files of machines that are not this one."""

GiB = 1 << 30
V1_NO_LIMIT = 9223372036854771712
V2_MOUNT = "30 25 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"


def v1_mount(controllers, root="/"):
    point = f"/sys/fs/cgroup/{controllers}"
    return f"31 25 0:27 {root} {point} ro,nosuid master:9 - cgroup cgroup rw,{controllers}"


def cpuinfo(count, name="Some CPU", flags="fpu sse2", threads_per_core=1, sockets=1):
    cores = count // threads_per_core
    per_socket = cores // sockets
    return "\n".join(
        f"processor\t: {cpu}\nmodel name\t: {name}\nphysical id\t: {cpu % cores // per_socket}\n"
        f"core id\t\t: {cpu % per_socket}\nflags\t\t: {flags}\n"
        for cpu in range(count)
    )


def machine(root, files=None):
    """64 CPUs and 64 GiB, 48 of them available, in the cgroup v2 group /pod/app. None omits."""
    usual = {
        "proc/cpuinfo": cpuinfo(64),
        "proc/meminfo": f"MemTotal: {64 << 20} kB\nMemFree: 1024 kB\nMemAvailable: {48 << 20} kB",
        "proc/self/status": "Name:\tpython\nCpus_allowed_list:\t0-63",
        "proc/self/cgroup": "0::/pod/app",
        "proc/self/mountinfo": V2_MOUNT,
    }
    for name, content in (usual | (files or {})).items():
        if content is not None:
            path = root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else f"{content}\n".encode())
    return root
