//! Where each runtime puts a container's cgroup.
//!
//! With the systemd driver a container is a scope, `PREFIX-ID.scope`, in some slice. With the
//! cgroupfs driver it is a directory `ID` or `PREFIX-ID` under a parent. Users can choose slices
//! and parents, and rootless runtimes have their own, so the last components alone decide.

use std::fmt;

/// Who made a container, as far as can be told.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Runtime {
    Docker,
    Podman,
    Containerd,
    CriO,
    Lxc,
    Nspawn,
    Runc,
    Crun,
    Unknown,
}

impl fmt::Display for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Docker => "docker",
            Self::Podman => "podman",
            Self::Containerd => "containerd",
            Self::CriO => "cri-o",
            Self::Lxc => "lxc",
            Self::Nspawn => "systemd-nspawn",
            Self::Runc => "runc",
            Self::Crun => "crun",
            Self::Unknown => "-",
        })
    }
}

/// Whether `text` is an id as the OCI runtimes make them: 256 bits in hexadecimal.
pub(super) fn is_hash(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// The runtime and the id of the container whose top cgroup is at `path`.
pub(super) fn recognise(path: &str) -> Option<(Runtime, String)> {
    let mut upwards = path.rsplit('/');
    let (name, parent) = (upwards.next()?, upwards.next().unwrap_or_default());
    by_hash(name, parent).or_else(|| by_name(name, parent))
}

fn by_hash(name: &str, parent: &str) -> Option<(Runtime, String)> {
    let name = name.strip_suffix(".scope").unwrap_or(name);
    // A cgroupfs runtime that is handed systemd's `slice:prefix:id` uses it as a plain name.
    let (prefix, id) = name.rsplit_once(['-', ':']).unwrap_or(("", name));
    let runtime = match prefix.rsplit(':').next()? {
        "docker" => Runtime::Docker,
        "libpod" | "libpod-payload" => Runtime::Podman,
        "cri-containerd" | "nerdctl" => Runtime::Containerd,
        "crio" => Runtime::CriO,
        "runc" => Runtime::Runc,
        "crun" => Runtime::Crun,
        "" if parent == "docker" => Runtime::Docker,
        "" => Runtime::Unknown,
        // Among these are the monitors, libpod-conmon and crio-conmon.
        _ => return None,
    };
    is_hash(id).then(|| (runtime, id.to_owned()))
}

fn by_name(name: &str, parent: &str) -> Option<(Runtime, String)> {
    let between = |prefix, suffix| name.strip_prefix(prefix)?.strip_suffix(suffix);
    if let Some(name) = name.strip_prefix("lxc.payload.") {
        return Some((Runtime::Lxc, name.into()));
    }
    if matches!(parent, "lxc" | "lxc.payload") {
        return Some((Runtime::Lxc, name.into()));
    }
    if let Some(instance) = between("systemd-nspawn@", ".service") {
        return Some((Runtime::Nspawn, unescape(instance)));
    }
    // machined gives libvirt's machines such scopes too.
    let machine = unescape(between("machine-", ".scope")?);
    let of_libvirt = |driver| {
        let (number, name) = machine.strip_prefix(driver)?.split_once('-')?;
        number.parse::<u32>().is_ok().then(|| name.to_owned())
    };
    match (of_libvirt("qemu-"), of_libvirt("lxc-")) {
        (Some(_), _) => None,
        (_, Some(name)) => Some((Runtime::Lxc, name)),
        _ => Some((Runtime::Nspawn, machine)),
    }
}

/// Undoes the `\x2d` of systemd's unit names.
fn unescape(unit: &str) -> String {
    let mut parts = unit.split("\\x");
    let mut bytes = parts.next().unwrap_or_default().as_bytes().to_vec();
    for part in parts {
        match part.get(..2).and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
            Some(byte) => bytes.extend([&[byte], &part.as_bytes()[2..]].concat()),
            None => bytes.extend([b"\\x", part.as_bytes()].concat()),
        }
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

#[cfg(test)]
mod tests {
    use super::Runtime::*;
    use super::*;

    const HASH: &str = "4f1c9be0a7d35e2c8b6f90d1e3a5c7b9f2d4e6a8c0b1d3f5e7a9c2b4d6f8e0a1";
    const USER: &str = "/user.slice/user-1000.slice/user@1000.service";
    const POD: &str = "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod12_ab.slice";

    fn spell(path: &str) -> String {
        path.replace("ID", HASH).replace("USER", USER).replace("POD", POD)
    }

    /// Each row: the cgroup, its runtime, its id. The comments name the runtime's own source.
    const LAYOUTS: &[(&str, Runtime, &str)] = &[
        // moby, daemon/oci_linux.go: cgroupfs, systemd, rootless, and --cgroup-parent.
        ("/docker/ID", Docker, "ID"),
        ("/system.slice/docker-ID.scope", Docker, "ID"),
        ("USER/user.slice/docker-ID.scope", Docker, "ID"),
        ("/my-parent/ID", Unknown, "ID"),
        // podman, libpod/container_internal_linux.go: cgroupfs, systemd, rootless, a pod, and
        // --cgroups=split.
        ("/libpod_parent/libpod-ID", Podman, "ID"),
        ("/machine.slice/libpod-ID.scope", Podman, "ID"),
        ("USER/user.slice/libpod-ID.scope", Podman, "ID"),
        ("/machine.slice/machine-libpod_pod_12ab.slice/libpod-ID.scope", Podman, "ID"),
        ("/system.slice/web.service/libpod-payload-ID", Podman, "ID"),
        // containerd's CRI plugin, getCgroupsPath: cgroupfs, systemd, and a mix of the two.
        ("/kubepods/besteffort/pod12-ab/ID", Unknown, "ID"),
        ("POD/cri-containerd-ID.scope", Containerd, "ID"),
        (
            "/system.slice/containerd.service/kubepods-pod12.slice:cri-containerd:ID",
            Containerd,
            "ID",
        ),
        // nerdctl, generateCgroupPath.
        ("/system.slice/nerdctl-ID.scope", Containerd, "ID"),
        // CRI-O, internal/config/cgmgr: cgroupfs and systemd.
        ("/kubepods/burstable/pod12-ab/crio-ID", CriO, "ID"),
        ("POD/crio-ID.scope", CriO, "ID"),
        // LXC, src/lxc/cgroups: 4 and later, unprivileged, 3.1, and before.
        ("/lxc.payload.web", Lxc, "web"),
        ("USER/app.slice/run-r12.scope/lxc.payload.web", Lxc, "web"),
        ("/lxc.payload/web", Lxc, "web"),
        ("/lxc/101", Lxc, "101"),
        // libvirt, docs/cgroups.rst.
        (r"/machine.slice/machine-lxc\x2d11111\x2dweb.scope", Lxc, "web"),
        // systemd, src/nspawn/nspawn-register.c and units/systemd-nspawn@.service.
        (r"/machine.slice/machine-my\x2dweb.scope", Nspawn, "my-web"),
        ("/machine.slice/systemd-nspawn@my-web.service", Nspawn, "my-web"),
    ];

    const NOT_CONTAINERS: &[&str] = &[
        "/",
        "/docker",
        "/docker/buildkit",
        "/system.slice/docker.service",
        "/system.slice/docker-4f1c.scope",
        "/machine.slice/libpod-conmon-ID.scope",
        "/machine.slice/libpod-ID.scope/container",
        "POD",
        "POD/crio-conmon-ID.scope",
        "/lxc.monitor.web",
        "/lxc.payload.web/init.scope",
        r"/machine.slice/machine-qemu\x2d1\x2dvm1.scope",
    ];

    #[test]
    fn each_runtimes_layout_is_recognised() {
        for &(path, runtime, id) in LAYOUTS {
            assert_eq!(recognise(&spell(path)), Some((runtime, spell(id))), "{path}");
        }
    }

    #[test]
    fn their_neighbours_are_not() {
        for path in NOT_CONTAINERS {
            assert_eq!(recognise(&spell(path)), None, "{path}");
        }
    }

    #[test]
    fn a_broken_escape_stays_as_it_is() {
        assert_eq!(unescape(r"a\xé\x4\x41\x"), r"a\xé\x4A\x");
    }
}
