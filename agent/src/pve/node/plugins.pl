# Asks the node's own storage plugins, and prints their answers as one line of JSON.
#
# abilities         what each storage can do
# owners VOLUME...  the VMID that each volume belongs to, or null
# activate VOLUME   makes it readable, as before a copy, and gives its path and format
use strict;
use warnings;

use JSON::PP;
use PVE::Cluster;
use PVE::Storage;

sub flag {
    my ($value) = @_;
    return $value ? JSON::PP::true : JSON::PP::false;
}

# Plugins answer for a volume, so each is asked about one named as a migration would name it.
sub abilities_of {
    my ($config, $id) = @_;
    my $storage = $config->{ids}->{$id};
    my $volume = sub {
        my ($kind, $format) = @_;
        return $storage->{path} ? "$id:100/$kind-100-disk-0.$format" : "$id:$kind-100-disk-0";
    };
    my $can = sub {
        my ($feature, @named) = @_;
        return PVE::Storage::volume_has_feature($config, $feature, $volume->(@named));
    };
    my $disk = $volume->('vm', 'raw');
    my @streams = eval { PVE::Storage::volume_transfer_formats($config, $disk, $disk, undef, undef, 0) };
    my $links = eval { $can->('template', 'vm', 'raw') && $can->('clone', 'base', 'raw') };
    my $qcow2 = $storage->{path} && eval { $can->('snapshot', 'vm', 'qcow2') };
    return {
        shared => flag($storage->{shared}),
        links => flag($links),
        renames => flag(scalar $can->('rename', 'vm', 'raw')),
        qcow2 => flag($qcow2),
        streams => \@streams,
    };
}

sub owner_of {
    my ($config, $volume) = @_;
    my (undef, undef, $vmid) = PVE::Storage::parse_volname($config, $volume);
    return $vmid ? int $vmid : undef;
}

sub activate {
    my ($config, $volume) = @_;
    PVE::Storage::activate_volumes($config, [$volume]);
    my $format = (PVE::Storage::parse_volname($config, $volume))[6];
    return { path => scalar PVE::Storage::path($config, $volume), format => $format // 'raw' };
}

my ($question, @volumes) = @ARGV;
PVE::Cluster::cfs_update(1);
my $config = PVE::Storage::config();
my %answers;
if ($question eq 'owners') {
    $answers{$_} = eval { owner_of($config, $_) } for @volumes;
}
elsif ($question eq 'activate') {
    $answers{$_} = activate($config, $_) for @volumes;
}
else {
    $answers{$_} = eval { abilities_of($config, $_) } for keys %{ $config->{ids} };
}
print "\n", encode_json(\%answers), "\n";
