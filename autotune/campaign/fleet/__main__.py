from autotune.campaign.fleet.local import main

main()
