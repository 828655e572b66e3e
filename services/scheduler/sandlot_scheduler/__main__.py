from sandlot_scheduler.main import main

main()
