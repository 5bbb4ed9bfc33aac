//! The devices of this host, and which of them a name refers to.

use super::{Device, DeviceId, DeviceSet, GpuName, MAX_DEVICES, PciAddress, join_ids};

/// A physical GPU as the driver describes it.
#[derive(Clone, Debug)]
pub struct Card {
    pub index: u32,
    pub uuid: String,
    pub name: String,
    pub pci: Option<PciAddress>,
    /// In MIG mode, each slice's number and UUID. The card itself is then unusable.
    pub slices: Option<Vec<(u32, String)>>,
}

#[derive(Clone, Debug, Default)]
pub struct Inventory {
    devices: Vec<Device>,
    /// Those within an inherited `CUDA_VISIBLE_DEVICES`.
    allowed: DeviceSet,
}

impl Inventory {
    pub fn new(cards: &[Card]) -> Self {
        let parts = cards.iter().flat_map(|card| match &card.slices {
            Some(slices) => slices.iter().map(|(slice, uuid)| (card, Some(*slice), uuid)).collect(),
            None => vec![(card, None, &card.uuid)],
        });
        let devices: Vec<_> = parts
            .take(MAX_DEVICES)
            .enumerate()
            .map(|(slot, (card, slice, uuid))| Device {
                slot,
                id: DeviceId { card: card.index, slice },
                uuid: uuid.clone(),
                card_uuid: card.uuid.clone(),
                name: card.name.clone(),
                pci: card.pci,
                simulated: false,
            })
            .collect();
        Self { allowed: (0..devices.len()).collect(), devices }
    }

    pub fn simulated(count: u32) -> Self {
        let card = |index| Card {
            index,
            uuid: format!("GPU-{index:08x}-0000-0000-0000-000000000000"),
            name: "Simulated GPU".to_owned(),
            pci: None,
            slices: None,
        };
        let mut inventory = Self::new(&(0..count).map(card).collect::<Vec<_>>());
        inventory.devices.iter_mut().for_each(|device| device.simulated = true);
        inventory
    }

    /// Keeps to the devices in an inherited `CUDA_VISIBLE_DEVICES`.
    ///
    /// CUDA ends the list silently at a bad entry, and servers then run on the CPU; here it is an error.
    pub fn restrict(&mut self, visible: &str) -> Result<(), String> {
        let mut allowed = DeviceSet::default();
        for word in GpuName::words(visible) {
            // CUDA takes any unique prefix of a UUID, however short.
            let is_uuid = word.starts_with("GPU-") || word.starts_with("MIG-");
            let name = if is_uuid { Ok(GpuName::Uuid(word.to_owned())) } else { GpuName::parse(word) };
            let found = name.map_err(|error| error.to_string()).and_then(|name| self.find(&name));
            let found = found
                .map_err(|cause| format!("CUDA_VISIBLE_DEVICES is {visible:?}: {cause}; {}", self.what_there_is()))?;
            found.iter().for_each(|device| allowed.insert(device.slot));
        }
        if allowed.is_empty() {
            return Err(format!(
                "CUDA_VISIBLE_DEVICES is empty, which hides every GPU; unset it or name some: {}",
                self.what_there_is()
            ));
        }
        self.allowed = allowed;
        Ok(())
    }

    /// Every device of the host by slot, allowed or not.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    pub fn usable(&self) -> impl Iterator<Item = &Device> {
        self.devices.iter().filter(|device| self.allowed.contains(device.slot))
    }

    /// The devices that a name refers to, allowed or not. A card in MIG mode stands for its slices.
    pub fn find(&self, name: &GpuName) -> Result<Vec<&Device>, String> {
        let matching = |test: &dyn Fn(&Device) -> bool| self.devices.iter().filter(|d| test(d)).collect::<Vec<_>>();
        let found = match name {
            GpuName::All => self.usable().collect(),
            GpuName::Id(id) => matching(&|d| d.id == *id || (id.slice.is_none() && d.id.card == id.card)),
            GpuName::Pci(address) => matching(&|d| d.pci == Some(*address)),
            GpuName::Range(first, last) => {
                let absent = (*first..=*last).find(|card| self.devices.iter().all(|d| d.id.card != *card));
                if let Some(card) = absent {
                    return Err(format!("there is no GPU {card}"));
                }
                matching(&|d| (*first..=*last).contains(&d.id.card))
            }
            GpuName::Uuid(prefix) => {
                let begins = |uuid: &str| uuid.get(..prefix.len()).is_some_and(|s| s.eq_ignore_ascii_case(prefix));
                let mut found = matching(&|d| d.uuid.eq_ignore_ascii_case(prefix));
                if found.is_empty() {
                    found = matching(&|d| begins(&d.uuid) || begins(&d.card_uuid));
                }
                let one_card = found.iter().all(|d| begins(&d.card_uuid) && d.id.card == found[0].id.card);
                if found.len() > 1 && !one_card {
                    return Err(format!("{prefix} fits GPUs {}, so give more of the UUID", join_ids(found)));
                }
                found
            }
        };
        if found.is_empty() { Err(format!("there is no GPU {name}")) } else { Ok(found) }
    }

    /// The usable devices that a list names, in the order given.
    pub fn select(&self, names: &[GpuName]) -> Result<Vec<&Device>, String> {
        let explain = |cause: String| format!("{cause}; {}", self.what_there_is());
        let mut selected: Vec<&Device> = Vec::new();
        for name in names {
            let (allowed, hidden): (Vec<_>, Vec<_>) =
                self.find(name).map_err(explain)?.into_iter().partition(|d| self.allowed.contains(d.slot));
            // A card in MIG mode may be named when only some of its slices were handed to us.
            if let Some(device) = hidden.iter().find(|h| allowed.iter().all(|a| a.id.card != h.id.card)) {
                return Err(explain(format!("GPU {} is outside the inherited CUDA_VISIBLE_DEVICES", device.id)));
            }
            for device in allowed {
                if selected.contains(&device) {
                    return Err(format!(
                        "GPU {} is named twice; for more workers on it set workers_per_gpu",
                        device.id
                    ));
                }
                selected.push(device);
            }
        }
        Ok(selected)
    }

    fn what_there_is(&self) -> String {
        match self.usable().count() {
            0 => "the driver lists no usable GPU".to_owned(),
            1 => format!("the only usable GPU is {}", join_ids(self.usable())),
            _ => format!("the usable GPUs are {}", join_ids(self.usable())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Card 1 has two MIG slices.
    fn host() -> Inventory {
        let card = |index: u32| Card {
            index,
            uuid: format!("GPU-aaaaaaaa-000{index}"),
            name: "A100".to_owned(),
            pci: PciAddress::parse(&format!("00000000:1{index}:00.0")),
            slices: (index == 1).then(|| vec![(0, "MIG-bbbbbbbb-1".into()), (1, "MIG-bbbbbbbb-11".into())]),
        };
        Inventory::new(&[card(0), card(1), card(2)])
    }

    fn select(inventory: &Inventory, text: &str) -> Result<String, String> {
        inventory.select(&GpuName::parse_list(text).unwrap()).map(join_ids)
    }

    #[test]
    fn names_find_their_devices_in_the_order_given() {
        for (text, ids) in [
            ("all", "0,1:0,1:1,2"),
            ("2 0", "2,0"),
            ("1", "1:0,1:1"),
            ("1-2", "1:0,1:1,2"),
            ("gpu-AAAAAAAA-0001", "1:0,1:1"),
            ("MIG-bbbbbbbb-1", "1:0"),
            ("0000:12:00.0", "2"),
        ] {
            assert_eq!(select(&host(), text).as_deref(), Ok(ids), "{text}");
        }
    }

    #[test]
    fn a_wrong_name_says_what_there_is() {
        assert_eq!(select(&host(), "0-4000000000").unwrap_err(), "there is no GPU 3; the usable GPUs are 0,1:0,1:1,2");
        assert!(select(&host(), "0:0").unwrap_err().starts_with("there is no GPU 0:0"));
        assert!(select(&host(), "GPU-aaaaaaaa").unwrap_err().contains("give more of the UUID"));
        assert!(select(&host(), "MIG-bbbbbbbb").unwrap_err().contains("fits GPUs 1:0,1:1"));
        assert!(select(&host(), "0,cuda:0").unwrap_err().contains("named twice"));
    }

    #[test]
    fn the_inherited_variable_is_an_allow_list_and_renumbers_nothing() {
        let mut inventory = host();
        inventory.restrict("2,MIG-bbbbbbbb-11").unwrap();
        assert_eq!(select(&inventory, "all").unwrap(), "1:1,2");
        assert_eq!(select(&inventory, "1").unwrap(), "1:1");
        assert!(select(&inventory, "0").unwrap_err().contains("outside the inherited"));
        for visible in ["", " ", "7", "0,-1"] {
            assert!(host().restrict(visible).unwrap_err().contains("0,1:0,1:1,2"), "{visible:?}");
        }
    }
}
