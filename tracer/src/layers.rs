//! Which folder of `src` may use which. `docs/architecture.md` says what each is for.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use regex::Regex;

/// Every layer may use these two.
const SHARED: [&str; 2] = ["base", "format"];

/// Each layer, with the others that it uses. None uses one that comes after it.
const EDGES: &[(&str, &str)] = &[
    ("base", ""),
    ("format", ""),
    ("files", ""),
    // The reading stack.
    ("timeline", "files"),
    ("report", "timeline"),
    ("model", "timeline"),
    ("analysis", "timeline model"),
    ("export", "files timeline report model analysis"),
    // The recording stack.
    ("plan", ""),
    ("kernel", "plan"),
    ("protocol", ""),
    ("transport", "protocol"),
    ("vm", "kernel"),
    ("container", "kernel"),
    ("timesync", "plan kernel transport vm"),
    ("capture", "plan kernel transport container"),
    ("record", "files timeline report plan kernel protocol transport vm timesync capture"),
    ("agent", "plan kernel protocol transport timesync capture"),
    ("map", "kernel vm"),
    ("watch", "plan kernel record map"),
    ("doctor", "plan kernel transport vm timesync record"),
];

/// The one layer that uses all others, and that none uses.
const TOP: &str = "cli";

pub(crate) fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.into()],
    }
}

/// The other layers that the code in a layer's folder names. Its files of tests may use any.
fn used_by(layer: &str, root: &Path) -> BTreeSet<String> {
    let path = Regex::new(r"\bcrate::(\w*)").unwrap();
    let mut used = BTreeSet::new();
    for file in sources(&root.join(layer)) {
        let within = file.strip_prefix(root).unwrap();
        if within.iter().any(|part| part == "tests" || part == "tests.rs") {
            continue;
        }
        let text = String::from_utf8_lossy(&fs::read(&file).unwrap()).into_owned();
        for line in text.lines().filter(|line| !line.trim_start().starts_with("//")) {
            for found in path.captures_iter(line) {
                assert!(!found[1].is_empty(), "{}: import one layer at a time", file.display());
                used.insert(found[1].to_owned());
            }
        }
    }
    used.remove(layer);
    used
}

#[test]
fn each_layer_uses_exactly_the_listed_ones() {
    let root = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/src"));
    let mut earlier = BTreeSet::new();
    for (layer, allowed) in EDGES {
        let mut used = used_by(layer, root);
        assert!(used.is_subset(&earlier), "{layer} uses a later layer: {used:?}");
        used.retain(|name| !SHARED.contains(&name.as_str()));
        let allowed = allowed.split_whitespace().map(String::from).collect();
        assert_eq!(used, allowed, "what {layer} uses");
        earlier.insert(layer.to_string());
    }
    let entries = fs::read_dir(root).unwrap().map(Result::unwrap);
    let folders: BTreeSet<_> = entries
        .filter(|entry| entry.path().is_dir() && entry.file_name() != TOP)
        .map(|entry| entry.file_name().into_string().unwrap())
        .collect();
    assert_eq!(folders, earlier);
}

/// The files outside `folder` that have a match for `pattern`. Tests may have any.
fn found_outside(folder: &str, pattern: &str) -> Vec<PathBuf> {
    let root = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/src"));
    let pattern = Regex::new(pattern).unwrap();
    let mut files = sources(root);
    files.retain(|file| {
        let within = file.strip_prefix(root).unwrap();
        let is_test = within.iter().any(|part| part == "tests" || part == "tests.rs");
        let is_free = is_test || within.starts_with(folder) || within == "layers.rs";
        !is_free && pattern.is_match(&String::from_utf8_lossy(&fs::read(file).unwrap()))
    });
    files
}

#[test]
fn only_the_kernel_layer_names_files_of_tracefs() {
    // Names of one word, such as `trace`, have other meanings too.
    let listed = Regex::new(r#"named\("(\w+_\w+)"\)"#).unwrap();
    let controls = include_str!("kernel/tracefs/control.rs");
    let names: Vec<_> = listed.captures_iter(controls).map(|found| found[1].to_owned()).collect();
    assert!(names.len() > 30);
    let pattern = format!(r#""(({})"|(options|events|per_cpu|instances)/)"#, names.join("|"));
    assert_eq!(found_outside("kernel", &pattern), [""; 0].map(PathBuf::from));
}

#[test]
fn only_one_folder_asks_which_processor_this_is() {
    assert_eq!(found_outside("kernel/arch", r"target_arch|std::arch"), [""; 0].map(PathBuf::from));
}

#[test]
fn the_manual_describes_every_layer() {
    let manual = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/architecture.md");
    let manual = fs::read_to_string(manual).unwrap();
    for layer in EDGES.iter().map(|(layer, _)| *layer).chain([TOP]) {
        assert!(manual.contains(&format!("| `{layer}` |")), "{layer}");
    }
}
