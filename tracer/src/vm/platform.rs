//! What a VM is configured with, so that a cure can name the right setting.

use std::fs;

use crate::base::ids::Pid;
use crate::format::private::settings::Platform;

pub(crate) fn platform(vmm: Pid) -> Platform {
    let read = |file: &str| {
        String::from_utf8_lossy(&fs::read(format!("/proc/{vmm}/{file}")).unwrap_or_default())
            .into_owned()
    };
    recognise(&read("cmdline"), &read("cgroup"))
}

/// A manager shows in the paths that it gives its VMM, or in the VMM's cgroup.
fn recognise(command_line: &str, cgroups: &str) -> Platform {
    let program = command_line.split('\0').next().unwrap_or_default();
    let program = program.rsplit('/').next().unwrap_or_default();
    match () {
        () if cgroups.contains("kubepods") => Platform::Kubernetes,
        () if command_line.contains("/qemu-server/") => Platform::Proxmox,
        () if command_line.contains("/libvirt/qemu/") => Platform::Libvirt,
        () if program.starts_with("firecracker") => Platform::Firecracker,
        () if program.starts_with("cloud-hypervisor") => Platform::CloudHypervisor,
        () if program.starts_with("qemu") || program == "kvm" => Platform::Qemu,
        () => Platform::Other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_manager_goes_before_its_vmm() {
        let libvirt = "/usr/libexec/qemu-kvm\0-object\0file=/var/lib/libvirt/qemu/domain-1/key\0";
        assert_eq!(recognise(libvirt, "0::/machine.slice"), Platform::Libvirt);
        assert_eq!(recognise(libvirt, "0::/kubepods.slice/pod1"), Platform::Kubernetes);
        assert_eq!(recognise("/usr/bin/kvm\0/var/run/qemu-server/100.qmp", ""), Platform::Proxmox);
        assert_eq!(recognise("/opt/qemu/bin/firecracker\0--id\0a", ""), Platform::Firecracker);
        assert_eq!(recognise("qemu-system-x86_64\0", ""), Platform::Qemu);
        assert_eq!(recognise("", ""), Platform::Other);
    }
}
