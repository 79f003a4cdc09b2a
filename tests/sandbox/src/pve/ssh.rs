//! How a command on another node reads in messages.

use crate::node::Node;

pub const NO_ROUTE: &str = "ssh: connect to host 127.0.0.1 port 22: No route to host";

pub fn command_line(target: &Node, command: &str) -> String {
    format!(
        "/usr/bin/ssh -e none -o 'BatchMode=yes' -o 'HostKeyAlias={0}' -o 'UserKnownHostsFile=/etc/pve/nodes/{0}/ssh_known_hosts' -o 'GlobalKnownHostsFile=none' root@127.0.0.1 {command}",
        target.spec.name
    )
}

pub fn failure(target: &Node, command: &str) -> String {
    format!("command '{}' failed: exit code 255", command_line(target, command))
}
