//! Finds out from a spool's events which of a container's unconfirmed tasks were traced after all.

use std::io::{self, BufReader};

use super::{Spool, data_file};
use crate::base::ids::{Cpu, MachineIndex, Pid};
use crate::format::dat::{FileOption, Head, read_fully};
use crate::format::event::name_and_id;
use crate::format::page::SubBuffer;
use crate::format::private::PrivateOption;
use crate::format::private::container::ContainerInfo;
use crate::record::store::BufferInfo;

/// These are recorded for an unlisted task too, if the task on their other side is listed.
const TWO_SIDED: [&str; 4] = ["sched_switch", "sched_waking", "sched_wakeup", "sched_wakeup_new"];

impl Spool {
    /// Strikes the unconfirmed tasks that have an event in `buffer`, if that is a container's.
    /// tracer never added them to ftrace's list, so they were on it from their birth.
    pub(super) fn confirm_tasks(
        &self,
        machine: MachineIndex,
        head: &mut Head,
        (number, buffer): (usize, &BufferInfo),
    ) -> io::Result<()> {
        let Some((position, mut container)) = container_of(head, &buffer.name) else {
            return Ok(());
        };
        let (layout, two_sided) = (head.metadata.layout(), two_sided_ids(head));
        let unconfirmed = &mut container.missed.unconfirmed;
        let mut page = vec![0; buffer.page_size as usize];
        for cpu in (0..head.cpus).map(Cpu) {
            for file in self.directory.halves(&data_file(machine, number, cpu))? {
                let mut file = BufReader::new(file);
                while !unconfirmed.is_empty() && read_fully(&mut file, &mut page)? == page.len() {
                    let events = SubBuffer::new(layout, &page).into_iter().flatten();
                    // An event starts with its format's id and, 4 bytes in, its task.
                    for (_, event) in events.map_while(Result::ok) {
                        if layout.endian.u16(event, 0).is_some_and(|id| !two_sided.contains(&id))
                            && let Some(pid) = layout.endian.u32(event, 4)
                        {
                            unconfirmed.remove(&Pid(pid.cast_signed()));
                        }
                    }
                }
            }
        }
        head.options[position] = FileOption::private(&container);
        Ok(())
    }
}

/// The option that describes the container of `instance`, and its position.
fn container_of(head: &Head, instance: &str) -> Option<(usize, ContainerInfo)> {
    head.options.iter().enumerate().find_map(|(position, option)| {
        let FileOption::Other { id, bytes } = option else { return None };
        let container = ContainerInfo::from_payload(*id, bytes)?.ok()?;
        (container.instance == instance).then_some((position, container))
    })
}

fn two_sided_ids(head: &Head) -> Vec<u16> {
    let systems = head.metadata.systems.iter().filter(|system| system.name == "sched");
    let events = systems.flat_map(|system| &system.formats).filter_map(|f| name_and_id(f).ok());
    events.filter(|(name, _)| TWO_SIDED.contains(name)).map(|(_, id)| id).collect()
}
