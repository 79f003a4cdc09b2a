package PVE::Cluster;

# The stand-in of PVE::Storage reads storage.cfg each time, so there is no cache to bring up to date.

use strict;
use warnings;

sub cfs_update {
    return;
}

1;
