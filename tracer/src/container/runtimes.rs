//! What the runtimes know: the names of containers, and the cgroups of those that have no hash.
//!
//! All of it is optional. A rootless runtime's files are an ordinary user's, so nothing here
//! waits for a file or reads one of any size, and a name is only ever compared and shown.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::Runtime;

/// The most that is read of one file.
const LARGEST: u64 = 16 << 20;

/// A container that runc or crun has a record of.
pub(super) struct OciRecord {
    pub(super) runtime: Runtime,
    pub(super) id: String,
    /// Spellings of its cgroup, best first.
    pub(super) cgroups: Vec<String>,
}

/// The runtimes' files under a root directory, which is `/` outside the tests.
pub(super) struct Runtimes<'a> {
    root: &'a Path,
    /// Names by id, for each list of all a runtime's containers that has been read.
    lists: HashMap<PathBuf, HashMap<String, String>>,
}

impl<'a> Runtimes<'a> {
    pub(super) fn new(root: &'a Path) -> Self {
        Self { root, lists: HashMap::new() }
    }

    pub(super) fn records(&self) -> Vec<OciRecord> {
        let run = self.root.join("run");
        let mut stores: BTreeSet<_> = entries(&run.join("containerd/runc")).collect();
        for base in entries(&run.join("user")).chain([run.clone()]) {
            stores.extend([base.join("runc"), base.join("crun")]);
        }
        stores.iter().flat_map(|store| entries(store)).filter_map(|dir| record(&dir)).collect()
    }

    /// The runtime and the name of the container with the hash `id` and the cgroup `path`.
    pub(super) fn name(
        &mut self,
        id: &str,
        path: &str,
        guess: Runtime,
    ) -> Option<(Runtime, String)> {
        let user = owner(path);
        // Only a bundle has the parts of a Kubernetes name one by one, so bundles come first.
        (self.in_containerd(id).map(|name| (Runtime::Containerd, name)))
            .or_else(|| Some((Runtime::CriO, self.in_crio(id)?)))
            .or_else(|| Some((Runtime::Docker, self.in_docker(id, user)?)))
            .or_else(|| {
                let runtime = if guess == Runtime::CriO { guess } else { Runtime::Podman };
                Some((runtime, self.in_storage(id, user)?))
            })
    }

    fn in_containerd(&self, id: &str) -> Option<String> {
        let states =
            ["run/containerd", "run/k3s/containerd", "var/snap/microk8s/common/run/containerd"];
        let tasks = states.map(|state| self.root.join(state).join("io.containerd.runtime.v2.task"));
        tasks.iter().flat_map(|tasks| entries(tasks)).find_map(|namespace| {
            let labels = &read_json(&namespace.join(id).join("config.json"))?["annotations"];
            let keys = ["sandbox-namespace", "sandbox-name", "container-name"];
            kubernetes_name(labels, keys.map(|key| format!("io.kubernetes.cri.{key}")))
                .or_else(|| text(&labels["nerdctl/name"]))
        })
    }

    fn in_crio(&self, id: &str) -> Option<String> {
        let bundle = self.root.join("run/containers/storage/overlay-containers").join(id);
        let labels = &read_json(&bundle.join("userdata/config.json"))?["annotations"];
        let keys = ["pod.namespace", "pod.name", "container.name"];
        kubernetes_name(labels, keys.map(|key| format!("io.kubernetes.{key}")))
    }

    fn in_docker(&self, id: &str, user: Option<u32>) -> Option<String> {
        let home = user.and_then(|user| self.home(user));
        let settings = self.settings(home.as_deref(), "docker/daemon.json");
        let configured = settings.filter_map(|file| text(&read_json(&file)?["data-root"]));
        let usual = ["var/lib/docker", "var/snap/docker/common/var-lib-docker"].map(String::from);
        let stores = self.dockerd_data_root(user).into_iter().chain(configured).chain(usual);
        let rootless = home.map(|home| home.join(".local/share/docker"));
        stores.map(|store| self.under_root(&store)).chain(rootless).find_map(|store| {
            text(&read_json(&store.join("containers").join(id).join("config.v2.json"))?["Name"])
        })
    }

    /// The `--data-root` on the command line of Docker's daemon.
    fn dockerd_data_root(&self, user: Option<u32>) -> Option<String> {
        let run = user.map_or("run".into(), |user| format!("run/user/{user}"));
        let pid: u32 = read(&self.root.join(run).join("docker.pid"))?.trim().parse().ok()?;
        let line = read(&self.root.join(format!("proc/{pid}/cmdline")))?;
        Some(line.split_once("\0--data-root")?.1.get(1..)?.split('\0').next()?.to_owned())
    }

    /// Podman and CRI-O keep their containers with the containers/storage library.
    fn in_storage(&mut self, id: &str, user: Option<u32>) -> Option<String> {
        let home = user.and_then(|user| self.home(user));
        let settings = self.settings(home.as_deref(), "containers/storage.conf");
        let configured =
            settings.filter_map(|file| Some(self.under_root(graph_root(&read(&file)?)?)));
        let mut stores: Vec<_> = configured.collect();
        stores.push(match home {
            Some(home) => home.join(".local/share/containers/storage"),
            None => self.root.join("var/lib/containers/storage"),
        });
        let drivers = stores.iter().flat_map(|store| entries(store));
        let drivers = drivers.filter(|dir| dir.to_string_lossy().ends_with("-containers"));
        let files = ["containers.json", "volatile-containers.json"];
        drivers.flat_map(|driver| files.map(|file| driver.join(file))).find_map(|file| {
            self.lists.entry(file).or_insert_with_key(|file| names(file)).get(id).cloned()
        })
    }

    /// Where a user may have this file of settings, and where the machine may.
    fn settings(&self, home: Option<&Path>, file: &str) -> impl Iterator<Item = PathBuf> + use<> {
        let own = home.map(|home| home.join(".config").join(file));
        own.into_iter().chain([self.root.join("etc").join(file)])
    }

    fn home(&self, user: u32) -> Option<PathBuf> {
        let accounts = fs::read_to_string(self.root.join("etc/passwd")).ok()?;
        accounts.lines().find_map(|line| match line.split(':').collect::<Vec<_>>()[..] {
            [_, _, number, _, _, home, ..] if number.parse() == Ok(user) => {
                Some(self.under_root(home))
            }
            _ => None,
        })
    }

    fn under_root(&self, path: &str) -> PathBuf {
        self.root.join(path.trim_start_matches('/'))
    }
}

/// The user whose slice the cgroup is in, unless that is root.
fn owner(path: &str) -> Option<u32> {
    let slice = |name: &str| name.strip_prefix("user-")?.strip_suffix(".slice")?.parse().ok();
    path.split('/').find_map(slice).filter(|&user| user != 0)
}

fn record(directory: &Path) -> Option<OciRecord> {
    let id = directory.file_name()?.to_str()?.to_owned();
    let (runtime, cgroups) = if let Some(status) = read_json(&directory.join("status")) {
        (Runtime::Crun, vec![status["cgroup-path"].clone()])
    } else {
        let paths = &read_json(&directory.join("state.json"))?["cgroup_paths"];
        // By controller. The unified hierarchy has none.
        (Runtime::Runc, ["pids", "freezer", "devices", ""].map(|key| paths[key].clone()).to_vec())
    };
    let cgroups = cgroups.iter().filter_map(Value::as_str).filter(|path| path.len() > 1);
    Some(OciRecord { runtime, id, cgroups: cgroups.map(str::to_owned).collect() })
}

/// `namespace/pod/container`. The container that only holds a pod's namespaces is `POD`.
fn kubernetes_name(labels: &Value, keys: [String; 3]) -> Option<String> {
    let [namespace, pod, container] = keys.map(|key| text(&labels[key]));
    Some(format!("{}/{}/{}", namespace?, pod?, container.as_deref().unwrap_or("POD")))
}

/// The `graphroot = "PATH"` of a `storage.conf`.
fn graph_root(settings: &str) -> Option<&str> {
    let value = settings.lines().find_map(|line| line.trim_start().strip_prefix("graphroot"))?;
    value.split(['"', '\'']).nth(1)
}

/// Each container's first name by its id, from a `containers.json`.
fn names(file: &Path) -> HashMap<String, String> {
    let list = read_json(file);
    let containers = list.iter().filter_map(Value::as_array).flatten();
    containers.filter_map(|entry| Some((text(&entry["id"])?, text(&entry["names"][0])?))).collect()
}

/// A string that is not empty. Docker starts its names with a slash, which users leave out.
fn text(value: &Value) -> Option<String> {
    Some(value.as_str()?.trim_start_matches('/').to_owned()).filter(|text| !text.is_empty())
}

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn read_json(path: &Path) -> Option<Value> {
    serde_json::from_str(&read(path)?).ok()
}

fn read(path: &Path) -> Option<String> {
    // Opening a device can do something, and opening a FIFO can wait.
    fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
    let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
    io::read_to_string(file.take(LARGEST)).ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use Runtime::*;

    const ROOTLESS: &str = "/user.slice/user-1000.slice/x";
    const CONTAINERD: &str = "run/containerd/io.containerd.runtime.v2.task/k8s.io/ID/config.json";

    /// Each row: a runtime's file, its text, the container's cgroup, and what that tells.
    const STATES: &[(&str, &str, &str, Runtime, &str)] = &[
        ("var/lib/docker/containers/ID/config.v2.json", r#"{"Name":"/web"}"#, "/", Docker, "web"),
        ("srv/docker/containers/ID/config.v2.json", r#"{"Name":"/moved"}"#, "/", Docker, "moved"),
        (
            "home/ann/.local/share/docker/containers/ID/config.v2.json",
            r#"{"Name":"/mine"}"#,
            ROOTLESS,
            Docker,
            "mine",
        ),
        (
            "var/lib/containers/storage/overlay-containers/containers.json",
            r#"[{"id":"other","names":["no"]},{"id":"ID","names":["db"]}]"#,
            "/",
            Podman,
            "db",
        ),
        (
            "home/ann/.local/share/containers/storage/vfs-containers/volatile-containers.json",
            r#"[{"id":"ID","names":["brief"]}]"#,
            ROOTLESS,
            Podman,
            "brief",
        ),
        (
            CONTAINERD,
            r#"{"annotations":{"io.kubernetes.cri.sandbox-namespace":"shop",
                "io.kubernetes.cri.sandbox-name":"front","io.kubernetes.cri.container-name":"web"}}"#,
            "/",
            Containerd,
            "shop/front/web",
        ),
        (CONTAINERD, r#"{"annotations":{"nerdctl/name":"web"}}"#, "/", Containerd, "web"),
        (
            "run/containers/storage/overlay-containers/ID/userdata/config.json",
            r#"{"annotations":{"io.kubernetes.pod.namespace":"shop","io.kubernetes.pod.name":"front"}}"#,
            "/",
            CriO,
            "shop/front/POD",
        ),
    ];

    fn machine(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        let settings = [
            ("etc/passwd", "root:x:0:0::/root:/bin/sh\nann:x:1000:1000::/home/ann:/bin/sh\n"),
            ("etc/docker/daemon.json", r#"{"data-root":"/srv/docker"}"#),
        ];
        for (path, text) in settings.iter().chain(files) {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        root
    }

    #[test]
    fn each_runtimes_state_gives_the_name() {
        for &(path, text, cgroup, runtime, name) in STATES {
            let found = Runtimes::new(machine(&[(path, text)]).path()).name("ID", cgroup, Unknown);
            assert_eq!(found, Some((runtime, name.into())), "{path}");
        }
    }

    #[test]
    fn damaged_state_gives_none() {
        for &(path, _, cgroup, ..) in STATES {
            for text in ["", "{", "7", "[7]", r#"{"Name":7,"annotations":[]}"#] {
                let root = machine(&[(path, text)]);
                assert_eq!(Runtimes::new(root.path()).name("ID", cgroup, Docker), None);
            }
        }
    }

    #[test]
    fn a_store_that_has_been_moved_is_found() {
        let docker = ("big/containers/ID/config.v2.json", r#"{"Name":"/web"}"#);
        let podman = ("big/overlay-containers/containers.json", r#"[{"id":"ID","names":["web"]}]"#);
        let conf = "[storage]\n# graphroot = \"/old\"\ngraphroot = \"/big\"\n";
        for (store, setting, cgroup) in [
            (docker, ("proc/7/cmdline", "dockerd\0--data-root\0/big\0-D\0"), "/"),
            (docker, ("proc/7/cmdline", "dockerd\0--data-root=/big\0"), "/"),
            (docker, ("home/ann/.config/docker/daemon.json", r#"{"data-root":"/big"}"#), ROOTLESS),
            (podman, ("etc/containers/storage.conf", conf), "/"),
            (podman, ("home/ann/.config/containers/storage.conf", conf), ROOTLESS),
        ] {
            let root = machine(&[store, setting, ("run/docker.pid", "7")]);
            let found = Runtimes::new(root.path()).name("ID", cgroup, Unknown);
            assert_eq!(found.unwrap().1, "web", "{setting:?}");
        }
    }

    #[test]
    fn runc_and_crun_say_where_their_containers_are() {
        let root = machine(&[
            ("run/crun/a/status", r#"{"pid":7,"cgroup-path":"/a"}"#),
            ("run/user/1000/runc/b/state.json", r#"{"cgroup_paths":{"":"/sys/fs/cgroup/b"}}"#),
        ]);
        let records = Runtimes::new(root.path()).records();
        let found: Vec<_> = records.iter().map(|r| (r.runtime, &*r.id, &*r.cgroups[0])).collect();
        assert_eq!(found, [(Crun, "a", "/a"), (Runc, "b", "/sys/fs/cgroup/b")]);
    }
}
