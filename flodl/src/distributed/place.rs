//! Which rank this process is, by its environment.

use std::net::IpAddr;
use std::str::FromStr;

use crate::error::{ErrorKind, Result, Site, ensure};

/// torchrun's sign that it holds the store, and rank 0 does not.
pub(super) const LAUNCHER_HOLDS_STORE: &str = "TORCHELASTIC_USE_AGENT_STORE";
const MOST_RANKS: usize = 1 << 20;

/// The environment variables for the rank, the world size and the local rank: torchrun's, then `srun`'s.
const NAMES: [[&str; 3]; 2] = [
    ["RANK", "WORLD_SIZE", "LOCAL_RANK"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"],
];

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Place {
    pub rank: usize,
    pub size: usize,
    pub local_rank: usize,
    pub host: String,
    pub port: u16,
    pub launcher_holds_store: bool,
    /// Where rank 0 listens, if the others know it by an address that is not its own.
    pub listen_at: Option<IpAddr>,
}

impl Place {
    /// None if the process was not started as a rank.
    pub fn of_process(site: Site) -> Result<Option<Self>> {
        let variable = |name: &str| Some(std::env::var_os(name)?.to_string_lossy().into_owned());
        Self::from(Variables { lookup: &variable, site })
    }

    fn from(variables: Variables<'_>) -> Result<Option<Self>> {
        let ([usual, slurm], site) = (NAMES, variables.site);
        let [rank_name, size_name, local_name] =
            if usual[..2].iter().any(|name| variables.text(name).is_some()) {
                usual
            } else if variables.text(slurm[1]).is_some_and(|tasks| tasks != "1") {
                slurm
            } else {
                return Ok(None);
            };
        let (rank, size) = (variables.needed(rank_name)?, variables.needed(size_name)?);
        ensure!(
            rank < size && size <= MOST_RANKS,
            site,
            InvalidArgument,
            "{rank_name} is {rank} and {size_name} is {size}; ranks count from 0, and there are at most {MOST_RANKS}"
        );
        let port = variables.needed("MASTER_PORT")?;
        ensure!(
            port != 0,
            site,
            InvalidArgument,
            "MASTER_PORT is 0, which the other ranks cannot find"
        );
        Ok(Some(Self {
            rank,
            size,
            local_rank: variables.optional(local_name)?.unwrap_or(rank),
            host: variables.needed::<String>("MASTER_ADDR")?.trim_matches(['[', ']']).to_owned(),
            port,
            launcher_holds_store: variables
                .text(LAUNCHER_HOLDS_STORE)
                .is_some_and(|text| text == "True"),
            listen_at: variables.optional("FLODL_LISTEN_ADDR")?,
        }))
    }

    pub fn holds_store(&self) -> bool {
        self.rank == 0 && !self.launcher_holds_store
    }

    /// Who holds the store, and where.
    pub fn holder(&self) -> String {
        let who = if self.launcher_holds_store { "the launcher" } else { "rank 0" };
        format!("{who} (at {}:{})", self.host, self.port)
    }
}

struct Variables<'a> {
    lookup: &'a dyn Fn(&str) -> Option<String>,
    site: Site,
}

impl Variables<'_> {
    fn text(&self, name: &str) -> Option<String> {
        (self.lookup)(name).map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
    }

    fn optional<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let wrong = |text| {
            self.site.error(
                ErrorKind::InvalidArgument,
                format!("{name} is {text:?}, which is no value that it can have"),
            )
        };
        self.text(name).map(|text| text.parse().map_err(|_| wrong(text))).transpose()
    }

    fn needed<T: FromStr>(&self, name: &str) -> Result<T> {
        let message = format!(
            "{name} is not set; a rank needs RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or `srun` and the last two"
        );
        self.optional(name)?.ok_or_else(|| self.site.error(ErrorKind::InvalidArgument, message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place(settings: &str) -> Result<Option<[usize; 3]>> {
        let pairs = Vec::from_iter(settings.split(' ').filter_map(|pair| pair.split_once('=')));
        let lookup = |name: &str| Some(pairs.iter().find(|pair| pair.0 == name)?.1.to_owned());
        let place = Place::from(Variables { lookup: &lookup, site: Site::here("test") })?;
        Ok(place.map(|place| [place.rank, place.size, place.local_rank]))
    }

    #[test]
    fn the_usual_variables_come_before_slurms() -> Result<()> {
        let slurm =
            "MASTER_ADDR=a MASTER_PORT=1 SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1";
        assert_eq!(place(slurm)?, Some([5, 8, 1]));
        assert_eq!(place(&format!("{slurm} RANK=2 WORLD_SIZE=3 LOCAL_RANK=0"))?, Some([2, 3, 0]));
        for alone in
            ["", "RANK= MASTER_PORT=1", "SLURM_PROCID=0", "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1"]
        {
            assert_eq!(place(alone)?, None);
        }
        Ok(())
    }

    #[test]
    fn a_wrong_or_missing_variable_is_named() {
        for (settings, start) in [
            ("RANK=0", "WORLD_SIZE is not set"),
            ("WORLD_SIZE=2", "RANK is not set"),
            ("RANK=-1 WORLD_SIZE=2", "RANK is \"-1\""),
            ("RANK=2 WORLD_SIZE=2", "RANK is 2 and WORLD_SIZE is 2"),
            ("RANK=0 WORLD_SIZE=2 MASTER_PORT=70000", "MASTER_PORT is \"70000\""),
            ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 MASTER_PORT=1", "MASTER_ADDR is not set"),
        ] {
            let error = place(settings).unwrap_err();
            assert!(error.message().starts_with(start), "{error}");
        }
    }
}
