//! Lists the running containers, and finds the one that a user means.

use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};

use super::runtimes::Runtimes;
use super::{Container, Runtime, layout};
use crate::base::text::printable;
use crate::format::private::container::{is_named, starts_id};
use crate::kernel::cgroup::{CgroupDir, Hierarchies};
use crate::kernel::system;

/// How many containers an error lists.
const MOST_LISTED: usize = 30;

/// The containers that have tasks, by name.
pub(crate) fn running() -> Result<Vec<Container>> {
    let mut containers = survey(&hierarchies()?, Path::new("/"))?;
    containers.retain(|container| container.threads > 0);
    Ok(containers)
}

/// The running container that has `query` as its id, its name, its cgroup or the start of its id.
pub(crate) fn find(query: &str) -> Result<Container> {
    let hierarchies = hierarchies()?;
    let known = survey(&hierarchies, Path::new("/"))?;
    choose(query.trim(), &hierarchies, &known).map_err(|error| {
        if system::has_global_cgroups() {
            return error;
        }
        anyhow!(
            "{error}\ntracer is in a cgroup namespace, which may hide containers: \
             run it with --cgroupns=host, or mount the host's /sys/fs/cgroup"
        )
    })
}

fn hierarchies() -> Result<Hierarchies> {
    ensure!(
        system::has_global_pids(),
        "tracer is in a pid namespace, and ftrace knows tasks by the host's pids: run it on the \
         host, or in a container with --pid=host --cgroupns=host (hostPID: true in Kubernetes)"
    );
    let hierarchies = Hierarchies::mounted()?;
    ensure!(
        !hierarchies.is_empty(),
        "no cgroup file system is mounted: mount -t cgroup2 none /sys/fs/cgroup"
    );
    Ok(hierarchies)
}

/// Every container, empty ones too. `root` is where the runtimes' files are.
fn survey(hierarchies: &Hierarchies, root: &Path) -> Result<Vec<Container>> {
    let mut known: Vec<Container> = Vec::new();
    for cgroup in hierarchies.all() {
        if let Some((runtime, id)) = layout::recognise(cgroup.path()) {
            // nspawn keeps itself beside the container.
            let payload = cgroup.child("payload").filter(|_| runtime == Runtime::Nspawn);
            let cgroup = payload.unwrap_or(cgroup);
            let same = |other: &Container| {
                other.cgroup.path() == cgroup.path() || (other.id == id && layout::is_hash(&id))
            };
            if !known.iter().any(|other| same(other) && other.threads > 0) {
                known.retain(|other| !same(other));
                known.push(describe(runtime, id, cgroup)?);
            }
        }
    }

    let mut runtimes = Runtimes::new(root);
    for container in &mut known {
        if !layout::is_hash(&container.id) {
            container.name = Some(container.id.clone());
        } else if let Some((runtime, name)) =
            runtimes.name(&container.id, container.cgroup.path(), container.runtime)
        {
            (container.runtime, container.name) = (runtime, Some(name));
        }
    }
    for record in runtimes.records() {
        let cgroups = record.cgroups.iter().flat_map(|spelling| hierarchies.resolve(spelling));
        let Some(cgroup) = in_use(cgroups.collect()) else { continue };
        let name = (!layout::is_hash(&record.id)).then(|| record.id.clone());
        let same =
            |other: &&mut Container| other.id == record.id || other.cgroup.path() == cgroup.path();
        match known.iter_mut().find(same) {
            Some(container) => container.name = container.name.take().or(name),
            None => known.push(Container { name, ..describe(record.runtime, record.id, cgroup)? }),
        }
    }
    known.sort_by(|a, b| {
        (a.name.is_none(), &a.name, &a.id).cmp(&(b.name.is_none(), &b.name, &b.id))
    });
    Ok(known)
}

fn describe(runtime: Runtime, id: String, cgroup: CgroupDir) -> Result<Container> {
    Ok(Container { id, name: None, runtime, threads: cgroup.threads()?.len(), cgroup })
}

/// The first of `cgroups` that has tasks, or else the first.
fn in_use(cgroups: Vec<CgroupDir>) -> Option<CgroupDir> {
    let has_tasks = |cgroup: &&CgroupDir| cgroup.threads().is_ok_and(|threads| !threads.is_empty());
    cgroups.iter().find(has_tasks).or(cgroups.first()).cloned()
}

fn choose(query: &str, hierarchies: &Hierarchies, known: &[Container]) -> Result<Container> {
    let running = || list("the running containers are", known.iter().filter(|c| c.threads > 0));
    ensure!(!query.is_empty(), "--container needs an id, a name or a cgroup; {}", running());
    let matching = |test: &dyn Fn(&Container) -> bool| -> Option<Vec<Container>> {
        Some(known.iter().filter(|c| test(c)).cloned().collect::<Vec<_>>())
            .filter(|all| !all.is_empty())
    };
    let named =
        |query: &str| matching(&|c| c.name.as_deref().is_some_and(|name| is_named(name, query)));
    let by_path = || {
        let cgroup = in_use(hierarchies.resolve(query))?;
        let container = describe(Runtime::Unknown, cgroup.path().into(), cgroup).ok()?;
        let owner = known.iter().find(|known| known.cgroup.path() == container.cgroup.path());
        let Container { id, name, runtime, .. } = owner.unwrap_or(&container).clone();
        Some(vec![Container { id, name, runtime, ..container }])
    };
    // Kubernetes shows an id as containerd://ID.
    let id = query.split_once("://").map_or(query, |(_, id)| id);

    let mut found = matching(&|c| c.id == id || c.name.as_deref() == Some(query))
        .or_else(|| named(query))
        .or_else(|| matching(&|c| layout::is_hash(&c.id) && starts_id(&c.id, id)))
        .or_else(by_path)
        .or_else(|| named(query.strip_prefix('/')?))
        .unwrap_or_default();
    if found.iter().any(|container| container.threads > 0) {
        found.retain(|container| container.threads > 0);
    }
    let query = printable(query);
    match &found[..] {
        [] => bail!("there is no container \"{query}\"; {}", running()),
        [one] if one.threads > 0 => Ok(one.clone()),
        [one, ..] if one.threads == 0 => {
            bail!("the container \"{query}\" has no tasks; {}", running())
        }
        several => bail!(
            "\"{query}\" is ambiguous, so give more of the id, or the cgroup; {}",
            list("it may be", several.iter())
        ),
    }
}

fn list<'a>(heading: &str, containers: impl Iterator<Item = &'a Container>) -> String {
    let line = |c: &Container| printable(&format!("{c}  {}", c.cgroup.path())).into_owned();
    let mut lines: Vec<_> = containers.map(line).collect();
    if lines.is_empty() {
        return "no container is running".into();
    }
    if lines.len() > MOST_LISTED {
        let more = lines.split_off(MOST_LISTED).len();
        lines.push(format!("and {more} more: see tracer list --containers"));
    }
    format!("{heading}:\n{}", lines.join("\n"))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn hash(start: &str) -> String {
        format!("{start:0<64}")
    }

    /// Asks on a machine with a few containers, and gives the instance's name or the error.
    fn ask(query: &str) -> Result<String, String> {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        };
        for (cgroup, threads) in [
            (format!("docker/{}", hash("abc1")), "10"),
            (format!("machine.slice/libpod-{}.scope/container", hash("abc2")), "20"),
            (format!("docker/{}", hash("dead")), ""),
            ("lxc.payload.abc".into(), "30"),
            ("machine.slice/machine-box.scope/payload".into(), "40"),
            ("plain/a b".into(), "50"),
            ("job".into(), "60"),
        ] {
            write(&format!("cgroup/{cgroup}/cgroup.threads"), threads);
        }
        let config = format!("var/lib/docker/containers/{}/config.v2.json", hash("abc1"));
        write(&config, r#"{"Name":"/web"}"#);
        write("run/crun/batch/status", r#"{"cgroup-path":"/job"}"#);

        let mounts = format!("1 0 0:1 / {}/cgroup rw - cgroup2 none rw", root.path().display());
        let hierarchies = Hierarchies::new(&mounts, "0::/").unwrap();
        let found = choose(query, &hierarchies, &survey(&hierarchies, root.path()).unwrap());
        found.map(|container| container.instance_name()).map_err(|error| error.to_string())
    }

    #[test]
    fn a_container_is_found_by_id_prefix_name_or_cgroup() {
        let id = hash("abc1");
        for query in [&id, "ABC1", "web", "/web", &format!("/docker/{id}/"), "docker://abc1"] {
            assert_eq!(ask(query).as_deref(), Ok("web-abc100000000"), "{query}");
        }
        assert_eq!(ask("abc2").as_deref(), Ok("container-abc200000000"));
        assert_eq!(ask("box").as_deref(), Ok("container-box"));
        assert_eq!(ask("batch").as_deref(), Ok("container-batch"));
        assert!(ask("/plain/a b").unwrap().starts_with("container-plain_a_b-"));
    }

    #[test]
    fn a_name_wins_over_a_prefix() {
        assert_eq!(ask("abc").as_deref(), Ok("container-abc"));
    }

    #[test]
    fn an_ambiguous_prefix_lists_only_the_candidates() {
        let error = ask("ab").unwrap_err();
        assert!(
            error.contains("web (abc1") && error.contains("abc2") && !error.contains("box"),
            "{error}"
        );
    }

    #[test]
    fn an_unknown_or_empty_container_lists_the_running_ones() {
        for (query, cause) in [("nope", "no container"), ("dead", "no tasks"), ("", "needs an id")]
        {
            let error = ask(query).unwrap_err();
            assert!(
                error.contains(cause) && error.contains("web") && error.contains("box"),
                "{error}"
            );
            assert!(!error.contains("dead0"), "{error}");
        }
    }
}
