//! A host's GPUs, and their part of a scenario's file.

use super::table::Table;
use super::{DeviceSpec, Problem, value};

pub(super) const MOST_OF_HOST: usize = 64;
pub(super) const KEYS: &[&str] = &[
    "name",
    "memory",
    "bar",
    "nic",
    "dma_buf",
    "peer_memory",
    "needs_flush",
    "acs",
    "ipc",
];

const USUAL_MEMORY: u64 = 16 << 30;
const USUAL_BAR: u64 = 256 << 20;
const SIZES: std::ops::RangeInclusive<u64> = 64 << 10..=256 << 30;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct GpuSpec {
    pub name: String,
    pub memory: u64,
    /// How much of the memory can be registered with NICs at once.
    pub bar: u64,
    /// The device that is nearest on the PCI bus.
    pub nic: Option<String>,
    pub dma_buf: bool,
    /// Whether `ibv_reg_mr` takes its addresses.
    pub peer_memory: bool,
    pub needs_flush: bool,
    /// Whether its memory registers, and every transfer then fails.
    pub acs: bool,
    pub ipc: bool,
}

fn size(text: &str) -> Result<u64, Problem> {
    let bytes = Some(value::size(text)?).filter(|bytes| SIZES.contains(bytes));
    bytes.ok_or_else(|| value::expected("a size from 64KiB to 256GiB", text))
}

impl GpuSpec {
    pub(super) fn read(
        name: String,
        table: &Table<'_>,
        devices: &[DeviceSpec],
    ) -> Result<Self, Problem> {
        let flag =
            |key, usual| Ok::<_, Problem>(table.parse(key, value::boolean)?.unwrap_or(usual));
        let nics = devices
            .iter()
            .map(|device| (device.name.as_str(), device.name.clone()));
        Ok(Self {
            name,
            memory: table.parse("memory", size)?.unwrap_or(USUAL_MEMORY),
            bar: table.parse("bar", size)?.unwrap_or(USUAL_BAR),
            nic: table.parse("nic", |text| value::name_among("device", text, nics))?,
            dma_buf: flag("dma_buf", true)?,
            peer_memory: flag("peer_memory", true)?,
            needs_flush: flag("needs_flush", false)?,
            acs: flag("acs", false)?,
            ipc: flag("ipc", true)?,
        })
    }

    /// The lines of its table, without the defaults.
    pub(super) fn entries(&self) -> Vec<String> {
        let size = |key, bytes, usual| {
            (bytes != usual).then(|| format!("{key} = \"{}\"", value::format_size(bytes)))
        };
        let flag = |key, truth: bool, usual| (truth != usual).then(|| format!("{key} = {truth}"));
        let entries = [
            Some(format!("name = \"{}\"", self.name)),
            size("memory", self.memory, USUAL_MEMORY),
            size("bar", self.bar, USUAL_BAR),
            self.nic.as_ref().map(|nic| format!("nic = \"{nic}\"")),
            flag("dma_buf", self.dma_buf, true),
            flag("peer_memory", self.peer_memory, true),
            flag("needs_flush", self.needs_flush, false),
            flag("acs", self.acs, false),
            flag("ipc", self.ipc, true),
        ];
        entries.into_iter().flatten().collect()
    }
}
