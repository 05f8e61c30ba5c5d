//! Keeps other VMs out of an answer that goes to the owner of one.
//!
//! Names are replaced where an answer gets them. Searching its text for them afterwards would miss
//! those that the kernel has cut short, and a mangled sentence would give a name away.

use anyhow::{Result, ensure};
use foldhash::HashSet;

use super::roles::{HostTask, Role};
use super::{AnalysisScope, HostModel};
use crate::base::ids::VmIndex;

/// So much of a VM's name in a task's gives it away. The kernel cuts a task's name at 15 bytes.
const TELLING_LETTERS: usize = 4;

impl AnalysisScope<'_> {
    /// Calls the VMs that have not been chosen `other-1` and so on, and hides their tasks.
    pub(crate) fn redact(&mut self) -> Result<()> {
        if self.vms.is_empty() && self.vcpu_table.vms.len() == 1 {
            self.vms.push(VmIndex(0));
        }
        ensure!(
            !self.vms.is_empty(),
            "--redact must know whose names may stay: name the VM, as with --vm NAME"
        );
        let mut hidden = Vec::new();
        for index in VmIndex::all(self.vcpu_table.vms.len()).filter(|vm| !self.vms.contains(vm)) {
            let vm = &mut self.vcpu_table.vms[index];
            vm.name = format!("other-{}", hidden.len() + 1);
            hidden.push(std::mem::replace(&mut vm.plain_name, vm.name.clone()).to_lowercase());
        }
        self.hidden_names = Some(hidden);
        Ok(())
    }

    pub(crate) fn is_redacted(&self) -> bool {
        self.hidden_names.is_some()
    }
}

pub(super) struct Redaction<'a> {
    scope: &'a AnalysisScope<'a>,
    /// How the names of other VMs begin.
    name_starts: Vec<String>,
    /// Those that their VMMs have to themselves. Whatever else runs in one, or below it, works for that VM.
    cgroups: HashSet<&'a str>,
}

impl<'a> Redaction<'a> {
    pub(super) fn of(model: &'a HostModel<'a>) -> Option<Self> {
        let (scope, tasks) = (model.scope, &model.host().tasks);
        let names = scope.hidden_names.as_ref()?.iter().filter(|name| !name.trim().is_empty());
        let cgroups_of = |are_chosen: bool| -> HashSet<&'a str> {
            let vms = VmIndex::enumerate(&model.vcpu_table.vms);
            let vms = vms.filter(|(index, _)| scope.includes(Some(*index)) == are_chosen);
            let cgroups = vms.filter_map(|(_, vm)| tasks.last_cgroup(tasks.current(vm.pid?)));
            let paths = cgroups.map(|cgroup| model.cgroups[cgroup].path.as_str());
            // libvirt keeps a VMM's threads in cgroups below that of their VM.
            paths
                .map(|path| path.trim_end_matches("/emulator").trim_end_matches("/libvirt"))
                .collect()
        };
        let mut cgroups = &cgroups_of(false) - &cgroups_of(true);
        cgroups.remove("/");
        let name_starts = names.map(|name| name.chars().take(TELLING_LETTERS).collect()).collect();
        Some(Self { scope, name_starts, cgroups })
    }

    /// `vm` is the one that the task works for.
    pub(super) fn apply(&self, task: HostTask, vm: Option<VmIndex>) -> HostTask {
        if vm.is_some() && self.scope.includes(vm) {
            return task;
        }
        let tells_a_name = |name: &String| {
            self.name_starts.iter().any(|start| name.to_lowercase().contains(start))
        };
        let is_beside_a_vmm = task.cgroup.as_deref().is_some_and(|path| {
            let mut parents = path.match_indices('/').map(|(end, _)| &path[..end]);
            self.cgroups.contains(path) || parents.any(|parent| self.cgroups.contains(parent))
        });
        let is_hidden = vm.is_some()
            || matches!(task.role, Some(Role::Vcpu | Role::Container))
            || is_beside_a_vmm
            || tells_a_name(&task.comm)
            || tells_a_name(&task.program);
        let name = |own: String| if is_hidden { "hidden".into() } else { own };
        HostTask {
            comm: name(task.comm),
            program: name(task.program),
            container: task.container.map(|_| "hidden".into()),
            cgroup: None,
            ..task
        }
    }
}
