package PVE::Storage;

# Answers the few questions that are put to a node's storage plugins, for the types that the sandbox has.

use strict;
use warnings;

use Cwd qw(abs_path);

my $file = abs_path(__FILE__) =~ s{/usr/share/perl5/PVE/Storage[.]pm\z}{/etc/pve/storage.cfg}r;

my %lacks = (lvm => 'clone template', drbd => 'clone template', zfs => 'rename');
my %always_shared = map { $_ => 1 } qw(nfs cifs cephfs rbd zfs drbd);

sub config {
    open(my $handle, '<', $file) or die "cannot read $file: $!\n";
    my @lines = <$handle>;
    close $handle;
    my (%ids, $storage);
    for (@lines) {
        if (my ($type, $id) = /\A(\w+):\s*(\S+)/) {
            $storage = $ids{$id} = { type => $type, shared => $always_shared{$type} };
            $storage->{path} = "/mnt/pve/$id" if $type =~ /\A(?:nfs|cifs|cephfs)\z/;
        }
        elsif (my ($key, $value) = /\A\s+(\S+)\s*(\S*)/) {
            $storage->{$key} = length $value ? $value : 1;
        }
    }
    return { ids => \%ids };
}

sub storage_of {
    my ($config, $volume) = @_;
    my ($id) = split /:/, $volume;
    return $config->{ids}->{$id} // die "storage '$id' does not exist\n";
}

sub volume_has_feature {
    my ($config, $feature, $volume) = @_;
    return index($lacks{ storage_of($config, $volume)->{type} } // q{}, $feature) < 0;
}

sub volume_transfer_formats {
    my ($config, $volume) = @_;
    return storage_of($config, $volume)->{type} =~ /\Azfs/ ? 'zfs' : 'raw+size';
}

# Here a linked clone on block storage is a qcow2 file.
sub format_of {
    my ($volume) = @_;
    open(my $handle, '<', path(undef, $volume)) or return 'raw';
    read $handle, my $magic, 3;
    close $handle;
    return $magic eq 'QFI' ? 'qcow2' : 'raw';
}

sub parse_volname {
    my (undef, $volume) = @_;
    if (my ($name, $vmid, $format) = $volume =~ m{[:/]((?:vm|base)-(\d+)-[\w-]+(?:[.](\w+))?)\z}) {
        return ('images', $name, $vmid, undef, undef, undef, $format // format_of($volume));
    }
    my ($name, $vmid) = $volume =~ /:(pm-[\da-f]{8}_(\d+))\z/ or die "unable to parse '$volume'\n";
    return ('images', $name, $vmid);
}

sub activate_volumes {
    my ($config, $volumes) = @_;
    storage_of($config, $_) for @{$volumes};
    return;
}

sub path {
    my (undef, $volume) = @_;
    open(my $printed, '-|', 'pvesm', 'path', $volume) or die "cannot run pvesm: $!\n";
    my $path = <$printed>;
    close $printed or die "unable to parse volume ID '$volume'\n";
    chomp $path;
    return $path;
}

1;
