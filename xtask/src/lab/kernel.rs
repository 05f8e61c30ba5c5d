//! The kernels that the lab boots.

use std::fmt;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::debian::{self, Bundle, Root};
use crate::process::capture;

/// A Debian kernel, for the host and the guests alike.
#[derive(clap::ValueEnum, Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub enum Kernel {
    /// Debian 13's
    #[default]
    #[value(name = "6.12")]
    V6_12,
    /// Debian 12's
    #[value(name = "6.1")]
    V6_1,
    /// That of Debian 13's backports, when it was first fetched
    Latest,
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::V6_12 => "6.12",
            Self::V6_1 => "6.1",
            Self::Latest => "latest",
        })
    }
}

impl Kernel {
    /// Every kernel, the default first.
    pub const ALL: [Self; 3] = [Self::V6_12, Self::V6_1, Self::Latest];

    pub(super) fn unpack(self) -> Result<Unpacked> {
        let packages = "linux-image-amd64";
        let bundle = match self {
            Self::V6_12 => Bundle { name: "linux-6.12", suites: &["trixie"], packages },
            Self::V6_1 => Bundle { name: "linux-6.1", suites: &["bookworm"], packages },
            Self::Latest => Bundle {
                name: "linux-latest",
                suites: &["trixie", "trixie-backports"],
                packages: "linux-image-amd64/trixie-backports",
            },
        };
        Unpacked::index(bundle.unpack()?)
    }
}

/// A kernel's files in the cache.
pub(super) struct Unpacked {
    root: Root,
    release: String,
}

impl Unpacked {
    /// Does what the package's installation would: lists the modules' dependencies.
    fn index(root: Root) -> Result<Self> {
        let _lock = debian::lock("index.lock", "a kernel's modules to be indexed")?;
        let modules = root.join("lib/modules");
        if !modules.exists() {
            fs::create_dir_all(root.join("lib"))?;
            symlink("../usr/lib/modules", &modules)?;
        }
        let dir = fs::read_dir(&modules)?.next().context("the kernel has no modules")??;
        let release = dir.file_name().to_string_lossy().into_owned();
        if !dir.path().join("modules.dep.bin").exists() {
            capture(Command::new("/sbin/depmod").arg("-b").arg(root.join("")).arg(&release))?;
        }
        Ok(Self { root, release })
    }

    pub(super) fn image(&self) -> Result<PathBuf> {
        let release = &self.release;
        let places = [format!("boot/vmlinuz-{release}"), format!("lib/modules/{release}/vmlinuz")];
        let mut paths = places.iter().map(|place| self.root.join(place));
        paths.find(|path| path.is_file()).with_context(|| format!("Linux {release} has no image"))
    }

    /// The files of `names` and of all that they need, in the order to load them.
    pub(super) fn modules(&self, names: &[&str]) -> Result<Vec<PathBuf>> {
        let mut modprobe = Command::new("/sbin/modprobe");
        modprobe.args(["--all", "--show-depends", "-C", "/dev/null", "-S", &self.release, "-d"]);
        let mut files = Vec::new();
        for line in capture(modprobe.arg(self.root.join("")).args(names))?.lines() {
            let file = line.strip_prefix("insmod ").map(|file| PathBuf::from(file.trim_end()));
            files.extend(file.filter(|file| !files.contains(file)));
        }
        Ok(files)
    }
}
