//! Where each guest spends its time, from the instruction at which the host's interrupts find it.
//!
//! The guest has no say in when those come, so they sample it as a profiler's would.

use foldhash::HashMap;
use serde::Serialize;

use crate::base::ids::VmIndex;
use crate::format::catalog::Need;
use crate::model::notes::Unanswerable;
use crate::model::quality::DataQuality;
use crate::model::state::Exit;
use crate::model::tasks::Task;
use crate::model::{HostModel, Observer};

/// How many places are told apart. Further samples are counted without their address.
const MOST_PLACES: usize = 1 << 20;
/// Without a symbol, the addresses in a block of this size count as one place.
const BLOCK: u64 = 256;

/// The answer. `docs/json.md` describes the fields.
#[derive(Debug, Serialize)]
pub(crate) struct ProfileReport {
    pub(crate) vms: Vec<VmProfile>,
    #[serde(flatten)]
    pub(crate) quality: DataQuality,
}

#[derive(Debug, Serialize)]
pub(crate) struct VmProfile {
    pub(crate) vm: Option<String>,
    pub(crate) samples: u64,
    pub(crate) profile: Vec<HotPlace>,
}

#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
pub(crate) struct HotPlace {
    pub(crate) samples: u64,
    pub(crate) comm: Option<String>,
    pub(crate) kernel: bool,
    pub(crate) function: Option<String>,
    pub(crate) address: Option<String>,
}

/// A VM, a task in it, and an address.
type SampledPlace = (Option<VmIndex>, Option<Task>, Option<u64>);

/// Gathers the answer.
#[derive(Default)]
pub(crate) struct Profile {
    samples: HashMap<SampledPlace, u64>,
}

impl Observer for Profile {
    #[inline]
    fn exit(&mut self, vm: Option<VmIndex>, exit: &Exit) {
        if exit.reason.is_interrupt {
            let mut key = (vm, exit.task, exit.address);
            if self.samples.len() >= MOST_PLACES && !self.samples.contains_key(&key) {
                key.2 = None;
            }
            *self.samples.entry(key).or_default() += 1;
        }
    }
}

impl Profile {
    pub(crate) fn report(self, model: &HostModel<'_>) -> Result<ProfileReport, Unanswerable> {
        let mut quality = DataQuality::new(model, &[Need::EXITS, Need::ENTRIES])?;
        quality.should_have_guests(model, "tasks and functions are not named");
        let mut vms: Vec<_> =
            model.chosen().into_iter().map(|vcpu| model.vcpu_table[vcpu].vm).collect();
        vms.dedup();
        Ok(ProfileReport {
            vms: vms.into_iter().map(|vm| self.of_vm(model, vm)).collect(),
            quality,
        })
    }

    fn of_vm(&self, model: &HostModel<'_>, vm: Option<VmIndex>) -> VmProfile {
        let machine = vm.and_then(|vm| model.vcpu_table.vms[vm].machine);
        let mut places = HashMap::<HotPlace, u64>::default();
        for (&(_, task, address), &samples) in self.samples.iter().filter(|(key, _)| key.0 == vm) {
            // A 64-bit kernel has the upper half of the addresses.
            let kernel = address.is_some_and(|address| address >> 63 == 1);
            let file = machine
                .filter(|_| kernel)
                .map(|machine| &model.scope.recording.machines()[machine]);
            let function = file.zip(address).and_then(|(file, address)| file.function_at(address));
            let place = HotPlace {
                samples: 0,
                comm: machine
                    .zip(task)
                    .map(|(machine, task)| model.machines[machine].tasks.name(task)),
                kernel,
                address: address
                    .filter(|_| function.is_none())
                    .map(|at| format!("{:#x}", at - at % BLOCK)),
                function,
            };
            *places.entry(place).or_default() += samples;
        }
        let mut profile: Vec<_> =
            places.into_iter().map(|(place, samples)| HotPlace { samples, ..place }).collect();
        profile.sort_by(|a, b| b.cmp(a));
        VmProfile {
            vm: vm.map(|vm| model.vcpu_table.vms[vm].name.clone()),
            samples: profile.iter().map(|place| place.samples).sum(),
            profile,
        }
    }
}
