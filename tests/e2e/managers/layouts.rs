//! Proxmox and KubeVirt, on the layouts that they document.

use anyhow::{Result, ensure};
use xtask::lab::Lab;

use super::libvirt::LIBVIRT;
use super::{
    STAND_INS, add_stand_ins, assert_reaches, assert_records, cure_of, finding, json, make_busy,
    mapped, refusal, start_agent,
};
use crate::support::expect;

pub(super) fn proxmox(lab: &Lab) -> Result<()> {
    add_stand_ins(lab)?;
    start_agent(lab, 1)?;
    lab.run(&format!(
        "{STAND_INS}; as_proxmox $(cat /run/vm1.pid) 100 web -device vhost-vsock-pci,guest-cid=3
         as_proxmox $(tiny db) 101 db"
    ))?;
    let web = mapped(lab, 1)?;
    ensure!(web["name"] == "web" && web["vmid"] == 100 && web["cid"] == 3, "{web}");
    for guest in ["web", "3", "other@100"] {
        assert_reaches(lab, 1, guest)?;
    }
    assert_records(lab, 1, "100")?;
    for name in ["100", "web"] {
        let steal = json(lab, &format!("tracer steal --json --vm {name}"))?;
        ensure!(steal["vcpus"].as_array().is_some_and(|vcpus| vcpus.len() == 2), "{steal}");
    }
    let said = lab.run(
        "spawn watch tracer watch --vm 100 --vm 102 --dir incidents; wait_for grep -q watching watch.log
         signal vm1 STOP; sleep 0.5; signal vm1 CONT
         sleep 2; signal watch TERM; await watch; cat watch.log",
    )?;
    ensure!(said.contains("called 102") && !said.contains("called 100"), "{said}");
    ensure!(
        lab.run("tracer incidents --dir incidents --json --vm 100")?.contains("\"web\""),
        "{said}"
    );
    assert_eq!(lab.run("tracer incidents --dir incidents --json --vm 101")?, "");

    // A name that resolves is tried by TCP, whose failure is not the news.
    lab.run("echo 127.0.0.1 db >>/etc/hosts")?;
    let cure = "qm set 101 --args '-device vhost-vsock-pci,guest-cid=101'";
    for guest in ["101", "db"] {
        refusal(lab, guest, &["db (number 101", "has no vsock device. ", cure])?;
        expect(&lab.sh(&format!("tracer doctor -A {guest}"))?, 1, &["qm set 101"])?;
    }

    // This CID is on no command line.
    lab.run(&format!("{STAND_INS}; tiny clash -name clash cid=100"))?;
    refusal(lab, "100", &["100 may mean web (number 100", "clash (pid"])?;
    assert_reaches(lab, 1, "web@100")?;

    make_busy(lab, 1)?;
    let limit = "echo 30000 100000 >/sys/fs/cgroup/qemu.slice/100.scope/cpu.max; sleep 1.5";
    let limit = finding(lab, "100", limit, "cpu.limit")?;
    ensure!(
        limit["vm"] == "web" && cure_of(&limit).contains("`qm set 100 --cpulimit 0`"),
        "{limit}"
    );
    lab.run("tracer why -i why.dat 100 | grep -q '^web lost'").map(drop)
}

/// A real libvirt in a pod's namespaces and cgroup, with a domain as virt-launcher defines it.
pub(super) fn kubevirt(lab: &Lab) -> Result<()> {
    const POD: &str = "kubepods.slice/kubepods-pod1.slice/cri-containerd-1.scope";
    lab.add_libvirt()?;
    lab.run(&format!(
        "{LIBVIRT}; mkdir -p /sys/fs/cgroup/{POD}
         for cgroup in . kubepods.slice {POD}/..; do echo +cpu >/sys/fs/cgroup/$cgroup/cgroup.subtree_control; done
         export LIBVIRT_DEFAULT_URI=$(start_libvirt_apart pod {POD}); echo $LIBVIRT_DEFAULT_URI >uri
         domain_xml 2 shop_web |
           sed '/<vsock/d; s,</name>,&<metadata><kubevirt xmlns=\"http://kubevirt.io\"/></metadata>,' |
           boot_domain 2"
    ))?;
    lab.run(&format!(
        "grep -qx 0::/{POD} /proc/$(cat /run/vm2.pid)/cgroup; test ! -e /run/libvirt/qemu"
    ))?;
    assert_eq!(mapped(lab, 2)?["name"], "shop/web");
    refusal(lab, "shop/web", &["has no vsock device. ", "autoattachVSOCK"])?;

    // Without eBPF, only the pod's state has this CID. A launcher that is not root keeps it in `run`.
    lab.run(
        "echo \"<vsock model='virtio'><cid address='77'/></vsock>\" |
           virsh -c $(cat uri) attach-device shop_web /dev/stdin
         wait_for in_guest 2 'ls /sys/bus/virtio/drivers/vmw_vsock_virtio_transport/virtio*'",
    )?;
    start_agent(lab, 2)?;
    let without_ebpf = || lab.sh("TRACER_DISABLE=ebpf tracer doctor -A shop/web");
    expect(&without_ebpf()?, 0, &["vsock CID 77"])?;
    lab.run("cd /proc/$(cat /run/pod.pid)/root/run/libvirt/qemu; mkdir run; mv shop_web.xml run/")?;
    expect(&without_ebpf()?, 0, &["vsock CID 77"])?;

    for guest in ["web", "shop_web"] {
        assert_reaches(lab, 2, guest)?;
    }
    assert_records(lab, 2, "shop/web")?;
    lab.run("test -e trace-shop_web.dat; tracer steal --vm web | grep -q shop/web/0")?;

    make_busy(lab, 2)?;
    let limit = format!("echo 30000 100000 >/sys/fs/cgroup/{POD}/cpu.max; sleep 1.5");
    let limit = finding(lab, "shop/web", &limit, "cpu.limit")?;
    ensure!(
        limit["vm"] == "shop/web" && cure_of(&limit).contains("resources.limits.cpu"),
        "{limit}"
    );
    Ok(())
}
