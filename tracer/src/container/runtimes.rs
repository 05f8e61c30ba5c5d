//! What the runtimes know: the names of containers, and the cgroups of those that have no hash.
//!
//! All of it is optional. A rootless runtime's files are an ordinary user's, so nothing here
//! waits for a file or reads one of any size, and a name is only ever compared and shown.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, OpenOptions};
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde_json::Value;

use super::Runtime;

/// The most that is read of one file or one reply.
const LARGEST: u64 = 16 << 20;
const API_PATIENCE: Duration = Duration::from_secs(2);

/// A container that runc or crun has a record of.
pub(super) struct Record {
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

    pub(super) fn records(&self) -> Vec<Record> {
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
        let home = user.and_then(|user| self.home(user));
        // In a bundle's annotations Kubernetes's names are apart, so those come first.
        (self.in_containerd(id).map(|name| (Runtime::Containerd, name)))
            .or_else(|| Some((Runtime::CriO, self.in_crio(id)?)))
            .or_else(|| Some((Runtime::Docker, self.in_docker(id, home.as_deref())?)))
            .or_else(|| {
                let runtime = if guess == Runtime::CriO { guess } else { Runtime::Podman };
                Some((runtime, self.in_storage(id, home.as_deref())?))
            })
            .or_else(|| Some((guess, self.by_api(id, guess, user)?)))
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

    fn in_docker(&self, id: &str, home: Option<&Path>) -> Option<String> {
        let settings = read_json(&self.root.join("etc/docker/daemon.json"));
        let chosen = settings.and_then(|settings| text(&settings["data-root"]));
        let usual = ["var/lib/docker", "var/snap/docker/common/var-lib-docker"];
        let stores = chosen.as_deref().into_iter().chain(usual).map(|store| self.under_root(store));
        stores.chain(home.map(|home| home.join(".local/share/docker"))).find_map(|store| {
            text(&read_json(&store.join("containers").join(id).join("config.v2.json"))?["Name"])
        })
    }

    /// Podman and CRI-O keep their containers with the containers/storage library.
    fn in_storage(&mut self, id: &str, home: Option<&Path>) -> Option<String> {
        let rootless = home.map(|home| home.join(".local/share/containers/storage"));
        let store = rootless.unwrap_or_else(|| self.root.join("var/lib/containers/storage"));
        let drivers = entries(&store).filter(|dir| dir.to_string_lossy().ends_with("-containers"));
        let files = ["containers.json", "volatile-containers.json"];
        drivers.flat_map(|driver| files.map(|file| driver.join(file))).find_map(|file| {
            let list = self.lists.entry(file);
            list.or_insert_with_key(|file| names(read_json(file), "id", "names")).get(id).cloned()
        })
    }

    /// Docker's API, which Podman has too, knows a container whose files are in an unusual place.
    fn by_api(&mut self, id: &str, runtime: Runtime, user: Option<u32>) -> Option<String> {
        let run = self.root.join(user.map_or("run".into(), |user| format!("run/user/{user}")));
        let list = self.lists.entry(match runtime {
            Runtime::Docker => run.join("docker.sock"),
            Runtime::Podman => run.join("podman/podman.sock"),
            _ => return None,
        });
        list.or_insert_with_key(|socket| names(ask(socket), "Id", "Names")).get(id).cloned()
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

fn record(directory: &Path) -> Option<Record> {
    let id = directory.file_name()?.to_str()?.to_owned();
    let (runtime, cgroups) = if let Some(status) = read_json(&directory.join("status")) {
        (Runtime::Crun, vec![status["cgroup-path"].clone()])
    } else {
        let paths = &read_json(&directory.join("state.json"))?["cgroup_paths"];
        // By controller. The unified hierarchy has none.
        (Runtime::Runc, ["pids", "freezer", "devices", ""].map(|key| paths[key].clone()).to_vec())
    };
    let cgroups = cgroups.iter().filter_map(Value::as_str).filter(|path| path.len() > 1);
    Some(Record { runtime, id, cgroups: cgroups.map(str::to_owned).collect() })
}

/// `namespace/pod/container`. The container that only holds a pod's namespaces is `POD`.
fn kubernetes_name(labels: &Value, keys: [String; 3]) -> Option<String> {
    let [namespace, pod, container] = keys.map(|key| text(&labels[key]));
    Some(format!("{}/{}/{}", namespace?, pod?, container.as_deref().unwrap_or("POD")))
}

/// Each container's first name, from a list of objects with an id and a list of names.
fn names(list: Option<Value>, id: &str, names: &str) -> HashMap<String, String> {
    let containers = list.iter().filter_map(Value::as_array).flatten();
    containers.filter_map(|entry| Some((text(&entry[id])?, text(&entry[names][0])?))).collect()
}

/// A string that is not empty. Docker starts its names with a slash, which users leave out.
fn text(value: &Value) -> Option<String> {
    Some(value.as_str()?.trim_start_matches('/').to_owned()).filter(|text| !text.is_empty())
}

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn read_json(path: &Path) -> Option<Value> {
    // Opening a device can do something, and opening a FIFO can wait.
    fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
    let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
    let mut bytes = Vec::new();
    file.take(LARGEST).read_to_end(&mut bytes).ok()?;
    serde_json::from_slice(&bytes).ok()
}

/// The running containers. A reply to HTTP 1.0 comes in one piece and ends with the connection.
fn ask(socket: &Path) -> Option<Value> {
    // A blocking connect would wait for a listener whose backlog is full.
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let stream = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None).ok()?;
    net::connect(&stream, &SocketAddrUnix::new(socket).ok()?).ok()?;
    let mut stream = UnixStream::from(stream);
    stream.write_all(b"GET /containers/json HTTP/1.0\r\nHost: localhost\r\n\r\n").ok()?;
    stream.set_nonblocking(false).ok()?;

    let deadline = Instant::now() + API_PATIENCE;
    let (mut reply, mut piece) = (Vec::new(), [0; 16 << 10]);
    while (reply.len() as u64) < LARGEST {
        stream.set_read_timeout(Some(deadline.checked_duration_since(Instant::now())?)).ok()?;
        match stream.read(&mut piece).ok()? {
            0 => break,
            length => reply.extend(&piece[..length]),
        }
    }
    serde_json::from_slice(&reply[memchr::memmem::find(&reply, b"\r\n\r\n")?..]).ok()
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::os::unix::net::UnixListener;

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
    fn the_api_is_asked_last() {
        let root = machine(&[("run/other", "")]);
        let listener = UnixListener::bind(root.path().join("run/docker.sock")).unwrap();
        let server = std::thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            stream
                .write_all(b"HTTP/1.0 200 OK\r\n\r\n[{\"Id\":\"ID\",\"Names\":[\"/web\"]}]")
                .unwrap();
            request
        });
        assert_eq!(
            Runtimes::new(root.path()).name("ID", "/", Docker),
            Some((Docker, "web".into()))
        );
        assert_eq!(server.join().unwrap()[0], "GET /containers/json HTTP/1.0");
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
