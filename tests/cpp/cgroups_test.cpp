// Control groups' limits, read from imitations of /proc and /sys.
#include "runtime/cgroups.hpp"

#include <fstream>
#include <map>

#include "support.hpp"

namespace smalt::testing {
namespace {

namespace fs = std::filesystem;

class Cgroups : public ::testing::Test {
 protected:
  ~Cgroups() override { fs::remove_all(root_); }

  detail::Cgroups with(const std::map<std::string, std::string>& files) const {
    for (const auto& [name, text] : files) {
      fs::create_directories((root_ / name).parent_path());
      std::ofstream(root_ / name) << text;
    }
    return detail::Cgroups(root_);
  }

  fs::path root_ = fs::path(::testing::TempDir()) / ("cgroups-" + std::to_string(getpid()));
};

TEST_F(Cgroups, TheTightestAncestorOfANestedGroupHolds) {
  const auto groups =
      with({{"proc/self/cgroup", "0::/slurm/job_7/step_0\n"},
            {"proc/self/mountinfo",
             "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
             "30 20 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"},
            {"sys/fs/cgroup/slurm/memory.max", "9000\n"},
            {"sys/fs/cgroup/slurm/memory.stat", "anon 8000\nfile 900\nshmem 100\n"},
            {"sys/fs/cgroup/slurm/job_7/cpu.max", "250000 100000\n"},
            {"sys/fs/cgroup/slurm/job_7/memory.max", "4000\n"},
            {"sys/fs/cgroup/slurm/job_7/memory.stat", "anon 1000\n"},
            {"sys/fs/cgroup/slurm/job_7/step_0/cpu.max", "max 100000\n"},
            {"sys/fs/cgroup/slurm/job_7/step_0/memory.max", "max\n"},
            {"sys/fs/cgroup/slurm/job_8/memory.max", "10\n"}});
  EXPECT_EQ(groups.processors(), 3);
  EXPECT_EQ(groups.memory(), 4000);
  EXPECT_EQ(groups.available_memory(), 900);  // The other jobs have filled the parent.
}

TEST_F(Cgroups, VersionOneInAContainerThatSeesOnlyItsOwnGroup) {
  const auto groups = with(
      {{"proc/self/cgroup", "5:cpuset:/\n4:cpu,cpuacct:/docker/ab\n3:memory:/docker/ab/in\n0::/\n"},
       {"proc/self/mountinfo",
        "31 20 0:27 / /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset\n"
        "32 20 0:28 /docker/ab /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
        "33 20 0:29 /docker/ab /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"},
       {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "200000\n"},
       {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n"},
       {"sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n"},
       {"sys/fs/cgroup/memory/in/memory.limit_in_bytes", "5000\n"},
       {"sys/fs/cgroup/memory/in/memory.stat",
        "rss 1\nshmem 1\ntotal_rss 700\ntotal_shmem 300\n"}});
  EXPECT_EQ(groups.processors(), 2);
  EXPECT_EQ(groups.memory(), 5000);
  EXPECT_EQ(groups.available_memory(), 4000);
}

TEST_F(Cgroups, WithoutThemThereIsNoLimit) {
  const auto groups = with({{"proc/self/cgroup", "1:cpu:/\n"},
                            {"proc/self/mountinfo", "3 2 0:2 / /c rw - cgroup none rw,cpu\nodd\n"},
                            {"c/cpu.cfs_quota_us", "-1\n"},
                            {"c/cpu.cfs_period_us", "100000\n"}});
  EXPECT_EQ(groups.processors(), std::nullopt);
  EXPECT_EQ(groups.available_memory(), std::nullopt);
}

}  // namespace
}  // namespace smalt::testing
