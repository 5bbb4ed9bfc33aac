//! Lists the devices of this host, and finds the devices that a GPU name refers to.

use std::sync::OnceLock;

use super::{Device, DeviceId, DeviceSet, GpuName, Identity, MAX_DEVICES, PciAddress, join_ids};

/// The pool plans with this size. A simulated GPU has no readings.
const SIMULATED_MEMORY: u64 = 80 << 30;

/// A physical GPU as the driver describes it.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Card {
    pub index: u32,
    pub uuid: String,
    pub name: String,
    pub pci: Option<PciAddress>,
    pub cores: Vec<usize>,
    /// In MIG mode, each slice's number and UUID. The card itself is then unusable.
    pub slices: Option<Vec<(u32, String)>>,
    /// The bytes of the card, or of each slice.
    pub memory: Vec<Option<u64>>,
}

impl Card {
    /// `uuid` is the card's own, or that of one of its slices.
    fn identity(&self, uuid: &str) -> Identity {
        let Self { uuid: card_uuid, name, pci, cores, .. } = self.clone();
        let position = self.slices.iter().flatten().position(|(_, slice)| slice == uuid).unwrap_or(0);
        let memory = self.memory.get(position).copied().flatten();
        Identity { uuid: uuid.to_owned(), card_uuid, name, pci, cores, memory }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Inventory {
    devices: Vec<Device>,
    /// The devices that an inherited `CUDA_VISIBLE_DEVICES` allows.
    allowed: DeviceSet,
}

impl Inventory {
    pub fn simulated(count: u32) -> Self {
        let mut inventory = Self::default();
        for index in 0..count {
            let uuid = format!("GPU-{index:08x}-0000-0000-0000-000000000000");
            let (name, memory) = ("Simulated GPU".to_owned(), vec![Some(SIMULATED_MEMORY)]);
            inventory.add(&Card { index, uuid, name, memory, ..Card::default() });
        }
        inventory.devices.iter_mut().for_each(|device| device.simulated = true);
        inventory
    }

    pub fn add(&mut self, card: &Card) {
        let parts = match &card.slices {
            Some(slices) => slices.iter().map(|(slice, uuid)| (Some(*slice), uuid)).collect(),
            None => vec![(None, &card.uuid)],
        };
        for (slice, uuid) in parts {
            self.push(DeviceId { card: card.index, slice }, card.identity(uuid).into(), Identity::default());
        }
    }

    /// Adds a card that NVML counts but cannot describe. The card keeps its index, so that a config can name it.
    pub fn add_unidentified(&mut self, index: u32) {
        let presumed = Identity { name: "unknown".to_owned(), ..Identity::default() };
        self.push(DeviceId { card: index, slice: None }, OnceLock::new(), presumed);
    }

    fn push(&mut self, id: DeviceId, identity: OnceLock<Identity>, presumed: Identity) {
        let slot = self.devices.len();
        if slot < MAX_DEVICES {
            self.devices.push(Device { slot, id, simulated: false, identity: identity.into(), presumed });
            self.allowed.insert(slot);
        }
    }

    /// Assumes that a UUID or PCI address that matches no card means the next unidentified card.
    /// [`Self::identify`] checks that assumption before any worker runs on the card.
    pub fn presume(&mut self, name: &GpuName) {
        if self.devices.iter().any(|device| is_named(device, name)) {
            return;
        }
        let mut unknown = self.devices.iter_mut().filter(|device| !device.is_identified()).map(|it| &mut it.presumed);
        match name {
            GpuName::Uuid(uuid) if let Some(card) = unknown.find(|card| card.uuid.is_empty()) => {
                card.uuid = uuid.clone()
            }
            GpuName::Pci(address) if let Some(card) = unknown.find(|card| card.pci.is_none()) => {
                card.pci = Some(*address)
            }
            _ => {}
        }
    }

    /// Sets the identity of a card that was lost at the start. The error says why it is not the expected card.
    pub fn identify(&self, card: &Card) -> Result<(), String> {
        for device in self.of_card(card.index) {
            let Identity { uuid, pci, .. } = &device.presumed;
            let is_presumed = begins(&card.uuid, uuid) && pci.is_none_or(|pci| Some(pci) == card.pci);
            if card.slices.is_some() {
                return Err("it has come back in MIG mode".to_owned());
            }
            if !is_presumed || self.devices.iter().any(|it| it.is_identified() && it.identity().card_uuid == card.uuid)
            {
                return Err(format!("it has come back as {}, which is not the card that was expected", card.uuid));
            }
            device.identity.get_or_init(|| card.identity(&card.uuid));
        }
        Ok(())
    }

    /// Allows only the devices in an inherited `CUDA_VISIBLE_DEVICES`.
    ///
    /// CUDA silently ends the list at a bad entry, and servers then run on the CPU. Here a bad entry is an error.
    pub fn restrict(&mut self, visible: &str) -> Result<(), String> {
        let mut allowed = DeviceSet::default();
        for word in GpuName::words(visible) {
            // CUDA takes any unique prefix of a UUID, however short.
            let is_uuid = word.starts_with("GPU-") || word.starts_with("MIG-");
            let name = if is_uuid { Ok(GpuName::Uuid(word.to_owned())) } else { GpuName::parse(word) };
            name.iter().for_each(|name| self.presume(name));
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

    /// The card itself, or its slices, allowed or not.
    /// `id` is a [`DeviceId`](super::DeviceId) as text.
    pub fn with_id(&self, id: &str) -> Option<&Device> {
        self.usable().find(|device| device.id.to_string() == id)
    }

    pub fn of_card(&self, card: u32) -> impl Iterator<Item = &Device> {
        self.devices.iter().filter(move |device| device.id.card == card)
    }

    /// The devices that a name refers to, allowed or not. The name of a card in MIG mode means all its slices.
    pub fn find(&self, name: &GpuName) -> Result<Vec<&Device>, String> {
        let matching = |test: &dyn Fn(&Device) -> bool| self.devices.iter().filter(|d| test(d)).collect::<Vec<_>>();
        let found = match name {
            GpuName::All => self.usable().collect(),
            // A card that has been lost since the start has unknown slices, so it matches any slice number.
            GpuName::Id(id) => {
                matching(&|d| d.id == *id || (d.id.card == id.card && (id.slice.is_none() || !d.is_identified())))
            }
            GpuName::Pci(_) => matching(&|d| is_named(d, name)),
            GpuName::Range(first, last) => {
                let absent = (*first..=*last).find(|card| self.devices.iter().all(|d| d.id.card != *card));
                if let Some(card) = absent {
                    return Err(format!("there is no GPU {card}"));
                }
                matching(&|d| (*first..=*last).contains(&d.id.card))
            }
            GpuName::Uuid(prefix) => {
                let mut found = matching(&|d| d.identity().uuid.eq_ignore_ascii_case(prefix));
                if found.is_empty() {
                    found = matching(&|d| is_named(d, name));
                }
                if found.is_empty() && begins(prefix, "MIG-") {
                    found.extend(self.devices.iter().find(|d| !d.is_identified() && begins(&d.presumed.uuid, "MIG-")));
                }
                let one_card =
                    found.iter().all(|d| begins(&d.identity().card_uuid, prefix) && d.id.card == found[0].id.card);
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
            // A card in MIG mode may be named even if `CUDA_VISIBLE_DEVICES` allows only some of its slices.
            if let Some(device) = hidden.iter().find(|h| allowed.iter().all(|a| a.id.card != h.id.card)) {
                return Err(explain(format!("GPU {} is outside the inherited CUDA_VISIBLE_DEVICES", device.id)));
            }
            for device in allowed {
                if selected.contains(&device) && !device.is_identified() {
                    continue;
                }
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

fn begins(uuid: &str, prefix: &str) -> bool {
    uuid.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix))
}

/// Whether a UUID or a PCI address matches the device. False for every other kind of name.
fn is_named(device: &Device, name: &GpuName) -> bool {
    let Identity { uuid, card_uuid, pci, .. } = device.identity();
    match name {
        GpuName::Uuid(prefix) => begins(uuid, prefix) || begins(card_uuid, prefix),
        GpuName::Pci(address) => *pci == Some(*address),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Card 1 has two MIG slices.
    fn card(index: u32) -> Card {
        Card {
            index,
            cores: Vec::new(),
            memory: Vec::new(),
            uuid: format!("GPU-aaaaaaaa-000{index}"),
            name: "A100".to_owned(),
            pci: PciAddress::parse(&format!("00000000:1{index}:00.0")),
            slices: (index == 1).then(|| vec![(0, "MIG-bbbbbbbb-1".into()), (1, "MIG-bbbbbbbb-11".into())]),
        }
    }

    fn host() -> Inventory {
        let mut inventory = Inventory::default();
        (0..3).for_each(|index| inventory.add(&card(index)));
        inventory
    }

    #[test]
    fn a_card_that_was_lost_at_the_start_returns_only_as_the_card_that_was_named() {
        let mut inventory = host();
        inventory.add_unidentified(3);
        GpuName::parse_list("GPU-aaaaaaaa-0002 GPU-aaaaaaaa-0003").unwrap().iter().for_each(|it| inventory.presume(it));
        assert_eq!(select(&inventory, "GPU-aaaaaaaa-0003 GPU-aaaaaaaa-0002").unwrap(), "3,2");
        let planned = inventory.devices()[4].clone();
        for other in [1, 2, 4] {
            assert!(inventory.identify(&Card { index: 3, ..card(other) }).is_err() && !planned.is_identified());
        }
        inventory.identify(&card(3)).unwrap();
        assert_eq!(planned.identity().name, "A100");
    }

    #[test]
    fn a_card_that_was_lost_at_the_start_stands_for_its_slices() {
        for names in ["0 3:0 3:1", "0 MIG-cccccccc-0 MIG-cccccccc-1"] {
            let mut inventory = host();
            inventory.add_unidentified(3);
            GpuName::parse_list(names).unwrap().iter().for_each(|name| inventory.presume(name));
            assert_eq!(select(&inventory, names).unwrap(), "0,3");
        }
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
