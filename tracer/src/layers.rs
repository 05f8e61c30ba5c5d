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
    ("timeline", ""),
    ("report", "timeline"),
    ("model", "timeline"),
    ("analysis", "timeline model"),
    ("export", "timeline model analysis"),
    // The recording stack.
    ("plan", ""),
    ("kernel", "plan"),
    ("transport", ""),
    ("vm", "kernel"),
    ("container", "kernel"),
    ("timesync", "plan kernel transport vm"),
    ("capture", "plan kernel transport container"),
    ("record", "files timeline report plan kernel transport vm timesync capture"),
    ("agent", "plan kernel transport timesync capture"),
    ("map", "kernel vm"),
    ("doctor", "plan kernel transport vm timesync record"),
];

/// The one layer that uses all others, and that none uses.
const TOP: &str = "cli";

fn sources(path: &Path) -> Vec<PathBuf> {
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

#[test]
fn the_manual_describes_every_layer() {
    let manual = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/architecture.md");
    let manual = fs::read_to_string(manual).unwrap();
    for layer in EDGES.iter().map(|(layer, _)| *layer).chain([TOP]) {
        assert!(manual.contains(&format!("| `{layer}` |")), "{layer}");
    }
}
