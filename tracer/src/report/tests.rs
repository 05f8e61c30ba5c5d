//! What no recording by trace-cmd can show.

use std::convert::identity;
use std::io::Cursor;
use std::sync::Arc;

use super::*;
use crate::base::ids::MachineIndex;
use crate::format::dat::{self, Version};
use crate::format::private::container::{ContainerInfo, ContainerTask};
use crate::timeline::Machine;

/// The shell that the instance `second_one` starts with.
const SHELL: Pid = Pid(289);

/// The fixture with instances, one of which now stands for the container `web`.
fn with_container() -> Recording {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/reader/instances.dat");
    let source = Machine::open(path.as_ref()).unwrap();
    let mut head = source.whole_head().unwrap();
    head.add_private(&ContainerInfo {
        instance: "second_one".into(),
        name: Some("web".into()),
        tasks: vec![ContainerTask { pid: SHELL, inside: Pid(1), since: None }],
        ..ContainerInfo::default()
    });
    let mut file = Cursor::new(Vec::new());
    dat::write(&mut file, &head, Version::V6, source.buffers_to_copy(identity)).unwrap();
    Recording::new(vec![Machine::read(path.as_ref(), Arc::new(file.into_inner())).unwrap()])
}

fn report(container: &str, style: Style) -> anyhow::Result<String> {
    let recording = with_container();
    let criteria = Criteria { containers: vec![container.into()], ..Criteria::default() };
    let mut selection = Selection::new(&recording, criteria)?.unwrap();
    let (mut printer, mut events) = (Printer::new(&recording, style), recording.events());
    let mut text = Vec::new();
    while let Some(event) = events.next_event()? {
        if selection.shows(&event, &printer) {
            printer.print(&event, &mut text);
        }
    }
    Ok(String::from_utf8(text)?)
}

#[test]
fn a_container_is_chosen_by_name_and_shown_with_its_own_pids() {
    let outside = report("web", Style::default()).unwrap();
    assert!(outside.contains(" sh-289 ") && outside.lines().all(|l| l.starts_with("second_one:")));
    let inside = report("web", Style { container_pids: true, ..Style::default() }).unwrap();
    assert_eq!(inside, outside.replace("-289   [", "-1     ["));
    let json = report("web", Style { json: true, ..Style::default() }).unwrap();
    assert!(json.contains(r#""pid":289,"container_pid":1,"#));
    let error = report("db", Style::default()).unwrap_err().to_string();
    assert!(error.contains("web"), "{error}");
}

#[test]
fn a_name_that_is_learnt_shows_from_the_next_line_on() {
    let recording = with_container();
    let (mut printer, mut events) =
        (Printer::new(&recording, Style::default()), recording.events());
    let (event, mut text) = (events.next_event().unwrap().unwrap(), Vec::new());
    printer.print(&event, &mut text);
    printer.learn(MachineIndex(0), SHELL, b"renamed");
    printer.print(&event, &mut text);
    let text = String::from_utf8(text).unwrap();
    assert!(text.find(" sh-289 ").unwrap() < text.find(" renamed-289 ").unwrap());
}
