//! Parses GPU names as people write them. The inventory finds the devices that a name refers to.

use std::fmt;

use super::DeviceId;

/// Fewer digits than this could name another card after a hardware swap.
const MIN_UUID_DIGITS: usize = 8;
/// How CUDA, PyTorch and TensorFlow spell an index.
const INDEX_PREFIXES: [&str; 4] = ["/device:gpu:", "/gpu:", "gpu:", "cuda:"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GpuName {
    All,
    Id(DeviceId),
    /// Both ends included.
    Range(u32, u32),
    /// A whole UUID or a prefix of one.
    Uuid(String),
    Pci(PciAddress),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NameError {
    #[error(
        "{0:?} is not a GPU name; use an index (2, cuda:2), a range (0-3), a UUID (GPU-…), \
         a PCI bus id (0000:1a:00.0), a MIG slice (0:1) or all"
    )]
    Unreadable(String),
    #[error("{0:?} is too short for a UUID; give at least {MIN_UUID_DIGITS} hex digits")]
    ShortUuid(String),
    #[error("the range {0}-{1} runs backwards; write {1}-{0}")]
    Backwards(u32, u32),
}

impl GpuName {
    /// The words of a list that is split by commas or spaces, with or without brackets around it.
    pub fn words(text: &str) -> impl Iterator<Item = &str> {
        let text = text.trim().strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
        text.split(|c: char| c == ',' || c.is_whitespace()).filter(|word| !word.is_empty())
    }

    pub fn parse_list(text: &str) -> Result<Vec<Self>, NameError> {
        Self::words(text).map(Self::parse).collect()
    }

    pub fn parse(word: &str) -> Result<Self, NameError> {
        let lower = word.to_ascii_lowercase();
        let unreadable = || NameError::Unreadable(word.chars().take(80).collect());
        if lower == "all" {
            return Ok(Self::All);
        }
        if let Some(rest) = ["mig-gpu-", "mig-", "gpu-"].iter().find_map(|p| lower.strip_prefix(p)) {
            // Slashes occur in the MIG UUIDs of older drivers.
            if rest.len() > 64 || !rest.chars().all(|c| c.is_ascii_hexdigit() || "-/".contains(c)) {
                return Err(unreadable());
            }
            if rest.chars().filter(char::is_ascii_hexdigit).count() < MIN_UUID_DIGITS {
                return Err(NameError::ShortUuid(word.to_owned()));
            }
            return Ok(Self::Uuid(word.to_owned()));
        }
        if let Some(address) = PciAddress::parse(&lower) {
            return Ok(Self::Pci(address));
        }
        let rest = INDEX_PREFIXES.iter().find_map(|p| lower.strip_prefix(p)).unwrap_or(&lower);
        let number = |text| decimal(text).ok_or_else(unreadable);
        if let Some((first, last)) = rest.split_once('-') {
            let (first, last) = (number(first)?, number(last)?);
            return if first <= last { Ok(Self::Range(first, last)) } else { Err(NameError::Backwards(first, last)) };
        }
        Ok(Self::Id(match rest.split_once(':') {
            Some((card, slice)) => DeviceId { card: number(card)?, slice: Some(number(slice)?) },
            None => DeviceId { card: number(rest)?, slice: None },
        }))
    }
}

/// Accepts only digits, because `str::parse` alone would also accept a sign.
fn decimal(text: &str) -> Option<u32> {
    text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok())?
}

impl fmt::Display for GpuName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::All => f.write_str("all"),
            Self::Id(id) => id.fmt(f),
            Self::Range(first, last) => write!(f, "{first}-{last}"),
            Self::Uuid(uuid) => f.write_str(uuid),
            Self::Pci(address) => address.fmt(f),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct PciAddress {
    domain: u32,
    bus: u32,
    device: u32,
    function: u32,
}

impl PciAddress {
    /// NVML writes the domain with 8 digits; sysfs and `lspci` with 4.
    pub fn parse(text: &str) -> Option<Self> {
        let hex = |digits: &str, widths: &[usize]| {
            let fits = widths.contains(&digits.len()) && digits.bytes().all(|b| b.is_ascii_hexdigit());
            fits.then(|| u32::from_str_radix(digits, 16).ok())?
        };
        let (domain, rest) = text.split_once(':')?;
        let (bus, rest) = rest.split_once(':')?;
        let (device, function) = rest.split_once('.')?;
        Some(Self {
            domain: hex(domain, &[4, 8])?,
            bus: hex(bus, &[2])?,
            device: hex(device, &[2])?,
            function: hex(function, &[1])?,
        })
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { domain, bus, device, function } = self;
        write!(f, "{domain:08X}:{bus:02X}:{device:02X}.{function:X}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_an_index_is_the_same_name() {
        for word in ["2", "02", "cuda:2", "CUDA:2", "gpu:2", "/gpu:2", "/device:GPU:2"] {
            assert_eq!(GpuName::parse(word), Ok(GpuName::Id(DeviceId { card: 2, slice: None })), "{word}");
        }
    }

    #[test]
    fn lists_split_on_commas_and_spaces() {
        let names = GpuName::parse_list(" [0-3,\t0:1  ALL, 0000:1a:00.0 GPU-12ab34cd] ").unwrap();
        let shown: Vec<_> = names.iter().map(GpuName::to_string).collect();
        assert_eq!(shown, ["0-3", "0:1", "all", "00000000:1A:00.0", "GPU-12ab34cd"]);
    }

    #[test]
    fn near_misses_are_refused() {
        for word in ["-1", "+1", "1.0", "1gpu", "cuda:", "0:1:2", "99999999999", "GPU-xyz12345", "0:1a:00.0", "２"] {
            assert!(matches!(GpuName::parse(word), Err(NameError::Unreadable(_))), "{word}");
        }
        assert!(matches!(GpuName::parse("GPU-1234567"), Err(NameError::ShortUuid(_))));
        assert_eq!(GpuName::parse("3-1"), Err(NameError::Backwards(3, 1)));
    }
}
