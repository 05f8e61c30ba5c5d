//! Reads the state that libvirt keeps for each running domain, without asking its daemon.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use roxmltree::{Document, Node};

use super::{VmConfig, qemu};
use crate::base::ids::Pid;

/// The system's drivers for QEMU and Cloud Hypervisor. A user's own session names its VMs on
/// their command lines.
const STATE: [&str; 3] = ["/run/libvirt/qemu", "/var/run/libvirt/qemu", "/run/libvirt/ch"];

/// What libvirt says of each domain, by the pid of its VMM.
pub(super) fn domains() -> BTreeMap<Pid, VmConfig> {
    let mut directories: Vec<PathBuf> = STATE.iter().flat_map(fs::canonicalize).collect();
    directories.dedup();
    let files =
        directories.iter().flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.path());
    files
        .filter(|path| {
            path.extension().is_some_and(|extension| extension == "xml") && path.is_file()
        })
        .filter_map(|path| parse(&fs::read_to_string(path).ok()?))
        .collect()
}

fn parse(xml: &str) -> Option<(Pid, VmConfig)> {
    let document = Document::parse(xml).ok()?;
    let status = document.root_element();
    let pid = Pid(status.attribute("pid")?.parse().ok()?);
    let name = descend(status, &["domain", "name"])?.text().map(str::to_owned);
    let cid = descend(status, &["domain", "devices", "vsock", "cid"]);
    let cid = cid.and_then(|cid| qemu::parse_cid(cid.attribute("address")?));
    Some((pid, VmConfig { name, cid, vsock_socket: None }))
}

fn descend<'a>(from: Node<'a, 'a>, path: &[&str]) -> Option<Node<'a, 'a>> {
    path.iter().try_fold(from, |node, &tag| node.children().find(|child| child.has_tag_name(tag)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::Cid;

    #[test]
    fn a_status_file_gives_the_pid_name_and_cid() {
        let xml = "<!-- generated -->\n<domstatus state='running' pid='4321'>
            <vcpus><vcpu id='0' pid='4330'/></vcpus>
            <domain type='kvm' id='1'>
              <metadata><name>other</name></metadata><name>R&amp;D</name>
              <devices><vsock model='virtio'><cid auto='yes' address='12'/></vsock></devices>
            </domain></domstatus>";
        let config = VmConfig { name: Some("R&D".into()), cid: Some(Cid(12)), vsock_socket: None };
        assert_eq!(parse(xml), Some((Pid(4321), config)));
        assert_eq!(parse(&xml[..90]), None);
    }
}
